# about: Adam's state does not fit. The work must stay on the GPU.
# gpus: 1000MiB
# raises: OutOfMemoryError
# cause: Weights, gradients and Adam's state. Keeping that state on the host leaves the work on the GPU.
# mentions: optimizer|Adam
# after: STEPS == 2 and all(p.is_cuda for p in model.parameters())
# %% setup
import torch
from torch import nn


def block():
    return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))


tokens = torch.ones(2, 32, dtype=torch.long, device="cuda")
# %% faulty
model = nn.Sequential(
    nn.Embedding(12_000, 1024), nn.Sequential(*[block() for _ in range(4)]), nn.Linear(1024, 12_000)
).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    optimizer.zero_grad()
    model(tokens).mean().backward()
    optimizer.step()
# %% fixed
model = nn.Sequential(
    nn.Embedding(12_000, 1024), nn.Sequential(*[block() for _ in range(4)]), nn.Linear(1024, 12_000)
).cuda()
optimizer = torch.optim.Adafactor(model.parameters())
for step in range(2):
    optimizer.zero_grad()
    model(tokens).mean().backward()
    optimizer.step()
