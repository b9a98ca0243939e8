# holder: ^Tracker\.history\b
# kind: graph
# retained: 9040000
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


class Tracker:
    history = []

    def record(self, value):
        self.history.append(value)


# %% leaky
for step in range(8):
    Tracker().record(model(get_batch()[0]).mean())
# %% fixed
for step in range(8):
    Tracker().record(model(get_batch()[0]).mean().item())
