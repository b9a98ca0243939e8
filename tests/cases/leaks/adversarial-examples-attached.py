# holder: ^examples\b
# kind: graph
# retained: 6291456
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 32), nn.ReLU(), nn.Linear(32, 10)).to(DEVICE).eval()


def attack(x, y):
    x = x.clone().requires_grad_()
    F.cross_entropy(model(x), y).backward()
    return (x + 0.01 * x.grad.sign()).clamp(0, 1)


# %% leaky
examples = []
for step in range(8):
    x, y = torch.rand(64, 1024, device=DEVICE), torch.randint(10, (64,), device=DEVICE)
    examples.append(attack(x, y))
# %% fixed
examples = []
for step in range(8):
    x, y = torch.rand(64, 1024, device=DEVICE), torch.randint(10, (64,), device=DEVICE)
    examples.append(attack(x, y).detach())
