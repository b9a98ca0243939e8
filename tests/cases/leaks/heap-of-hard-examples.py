# holder: ^hardest\b
# kind: graph
# retained: 9040000
# %% setup
import heapq
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
hardest = []
for step in range(8):
    x, y = get_batch()
    heapq.heappush(hardest, (step, F.cross_entropy(model(x), y)))
# %% fixed
hardest = []
for step in range(8):
    x, y = get_batch()
    heapq.heappush(hardest, (step, F.cross_entropy(model(x), y).item()))
