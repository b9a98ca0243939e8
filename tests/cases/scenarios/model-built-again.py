# gpus: 1GiB
# raises: OutOfMemoryError
# expect: out-of-memory stale-variables
# mentions: `model` `optimizer`
# The old model, which its optimizer holds too, is alive while the new one is made.
# %% setup
import torch
from torch import nn


def build():
    return nn.Sequential(*[nn.Linear(2048, 2048, device="cuda") for _ in range(30)])


model = build()
optimizer = torch.optim.SGD(model.parameters())
# %% faulty
model = build()
optimizer = torch.optim.SGD(model.parameters())
