# holder: ^scores\b
# kind: graph
# retained: 9040000
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


model.requires_grad_(False)
# %% leaky
scores = []
for step in range(8):
    x = get_batch()[0].requires_grad_()
    scores.append(model(x).amax())
# %% fixed
scores = []
for step in range(8):
    x = get_batch()[0].requires_grad_()
    scores.append(model(x).amax().item())
