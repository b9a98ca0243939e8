# holder: ^meter\.sum\b
# kind: graph
# retained: 9040000
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


class AverageMeter:
    sum = count = 0

    def update(self, value, n=1):
        self.sum += value * n
        self.count += n


meter = AverageMeter()
# %% leaky
for step in range(8):
    x, y = get_batch()
    meter.update(F.cross_entropy(model(x), y), len(x))
# %% fixed
for step in range(8):
    x, y = get_batch()
    meter.update(F.cross_entropy(model(x), y).item(), len(x))
