# holder: ^model\b.*\.grad\b
# kind: tensors
# retained: 4333568
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model[4].parameters(), lr=0.01)


def get_batch(n=16):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
# %% fixed
model[:4].requires_grad_(False)
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
