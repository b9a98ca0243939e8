# holder: last_(traceback|value|exc)|traceback
# kind: graph
# retained: 9109512
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


def risky_step(n):
    x, y = get_batch(n)
    loss = F.cross_entropy(model(x), y)
    if n > 256:
        raise RuntimeError("out of memory (raised on purpose)")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# %% leaky
risky_step(4096)
# %% leaky
for step in range(8):
    risky_step(256)
# %% fixed
try:
    risky_step(4096)
except RuntimeError:
    pass
for step in range(8):
    risky_step(256)
