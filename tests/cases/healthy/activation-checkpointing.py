# %% setup
from torch.utils.checkpoint import checkpoint
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% healthy
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model[4](checkpoint(model[:4], x, use_reentrant=False))
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
