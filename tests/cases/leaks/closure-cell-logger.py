# holder: ^log\b
# kind: graph
# retained: 9039936
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


def make_logger():
    seen = []

    def log(value):
        seen.append(value)
        return len(seen)

    return log


log = make_logger()
# %% leaky
for step in range(8):
    x, y = get_batch()
    log(F.cross_entropy(model(x), y))
# %% fixed
for step in range(8):
    x, y = get_batch()
    log(F.cross_entropy(model(x), y).item())
