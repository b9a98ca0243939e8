# holder: ^optimizer\b
# kind: tensors
# retained: 4554936
# no_edit_on: cpu cuda
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


def build():
    return nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)).to(DEVICE)


# %% leaky
model = build()
optimizer = torch.optim.Adam(model.parameters())
for step in range(8):
    x, y = get_batch(32)
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
del model
# %% fixed
model = build()
optimizer = torch.optim.Adam(model.parameters())
for step in range(8):
    x, y = get_batch(32)
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
del model, optimizer
