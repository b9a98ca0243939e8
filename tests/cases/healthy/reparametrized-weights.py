# %% setup
from torch.nn.utils import prune
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.utils.weight_norm(nn.Linear(32, 512)),
    nn.ReLU(),
    nn.utils.spectral_norm(nn.Linear(512, 512)),
    nn.ReLU(),
    prune.random_unstructured(nn.Linear(512, 512), "weight", 0.5),
    nn.ReLU(),
    nn.utils.parametrizations.weight_norm(nn.Linear(512, 10)),
).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=32):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% healthy
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
