# holder: ^table\b
# kind: graph
# retained: 8912896
# %% setup
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
table = {"id": np.arange(8), "embedding": np.empty(8, dtype=object)}
for step in range(8):
    table["embedding"][step] = model(get_batch()[0]).mean(0)
# %% fixed
table = {"id": np.arange(8), "embedding": np.empty(8, dtype=object)}
with torch.no_grad():
    for step in range(8):
        table["embedding"][step] = model(get_batch()[0]).mean(0)
