# holder: ^errors\b
# kind: graph
# retained: 9040000
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


def check(x):
    logits = model(x)
    raise ValueError(f"unexpected shape {logits.shape}")


# %% leaky
errors = []
for step in range(8):
    try:
        check(get_batch()[0])
    except ValueError as error:
        errors.append(error)
# %% fixed
errors = []
for step in range(8):
    try:
        check(get_batch()[0])
    except ValueError as error:
        errors.append(str(error))
