# The cell builds its model and then overflows with activations, so a remedy run beforehand would be lost.
# gpus: 2GiB
# raises: OutOfMemoryError
# The blocks' activations fill the GPU; recomputing must be switched on after the line that builds the model.
# mentions: recompute
# after: STEPS == 3
# %% setup
import torch
from torch import nn


def block():
    return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))


rows = torch.randn(12_000, 512, device="cuda")
# %% faulty
model = nn.Sequential(*[block() for _ in range(12)]).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
# %% fixed
model = nn.Sequential(*[block() for _ in range(12)]).cuda()
import gpumagic

gpumagic.recompute(model, "*")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
