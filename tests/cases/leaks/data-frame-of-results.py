# holder: ^results\b
# kind: graph
# retained: 9040000
# needs: pandas
# %% setup
import pandas as pd
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
results = pd.DataFrame({"step": range(8), "score": [None] * 8})
for step in range(8):
    results.at[step, "score"] = [model(get_batch()[0]).mean()]
# %% fixed
results = pd.DataFrame({"step": range(8), "score": [None] * 8})
for step in range(8):
    results.at[step, "score"] = [model(get_batch()[0]).mean().item()]
