# holder: ^rollout\.values\b
# kind: graph
# retained: 8912896
# %% setup
from types import SimpleNamespace
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


rollout = SimpleNamespace(values=torch.zeros(8, 512, 10, device=DEVICE), rewards=torch.zeros(8, 512, device=DEVICE))
# %% leaky
for step in range(8):
    rollout.values[step] = model(get_batch()[0])
    rollout.rewards[step] = 1.0
# %% fixed
with torch.no_grad():
    for step in range(8):
        rollout.values[step] = model(get_batch()[0])
        rollout.rewards[step] = 1.0
