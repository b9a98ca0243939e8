# about: One Accelerator serves a learning-rate search, and each trial leaves its model on the GPU.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: `accelerator` keeps each model and optimizer passed to prepare(); call accelerator.free_memory() after each trial.
# mentions: accelerator free_memory|\.clear\(
# needs: accelerate
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from accelerate import Accelerator

accelerator = Accelerator()
data = torch.randn(16, 2048, device=accelerator.device)


def trial(lr):
    model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    model, optimizer = accelerator.prepare(model, optimizer)
    for step in range(2):
        optimizer.zero_grad()
        loss = F.mse_loss(model(data), data)
        accelerator.backward(loss)
        optimizer.step()
    return loss.item()


# %% faulty
scores = {}
for power in range(10):
    scores[power] = trial(0.1 / 2**power)
# %% fixed
scores = {}
for power in range(10):
    scores[power] = trial(0.1 / 2**power)
    accelerator.free_memory()
