# holder: ^totals\b
# kind: graph
# retained: 3677192
# %% setup
from collections import defaultdict
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
totals = defaultdict(float)
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    hidden = model[:4](x)
    parts = {"task": F.cross_entropy(model[4](hidden), y), "spread": hidden.std(dim=0).mean()}
    parts["task"].backward()
    optimizer.step()
    for name in parts:
        totals[name] += parts[name]
# %% fixed
totals = defaultdict(float)
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    hidden = model[:4](x)
    parts = {"task": F.cross_entropy(model[4](hidden), y), "spread": hidden.std(dim=0).mean()}
    parts["task"].backward()
    optimizer.step()
    for name in parts:
        totals[name] += parts[name].item()
