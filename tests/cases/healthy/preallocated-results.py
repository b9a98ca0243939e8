# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% healthy
results = torch.empty(32, 128, 256, device=DEVICE)
with torch.no_grad():
    for step in range(8):
        results[step] = model[:4](get_batch(128)[0])
