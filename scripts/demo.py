"""A training run whose validation loop keeps its graphs."""

import torch
import torch.nn.functional as F
from torch import nn

import gpumagic

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters())
batches = [(torch.randn(1024, 256, device=device), torch.randint(10, (1024,), device=device)) for _ in range(8)]

with gpumagic.measure() as report:
    for x, y in batches[:2]:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    val_loss = 0
    for x, y in batches:
        val_loss += F.cross_entropy(model(x), y)

print(report)
