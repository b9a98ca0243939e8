# %% setup
from collections import deque
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


recent = deque(maxlen=5)
# %% healthy
for step in range(8):
    x, y = get_batch()
    hidden = model[:4](x)
    loss = F.cross_entropy(model[4](hidden), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recent.append(hidden.detach())
