# gpus: 512MiB
# raises: OutOfMemoryError
# expect: out-of-memory tensors-retained
# mentions: `predictions` twice
# Each `cat` needs the old and the new tensor at once, and the cache fragments on the way.
# %% setup
import torch
from torch import nn

model, batch = nn.Linear(64, 8192).cuda(), torch.empty(512, 64, device="cuda")
# %% faulty
predictions = torch.empty(0, 8192, device="cuda")
with torch.no_grad():
    for _ in range(12):
        predictions = torch.cat([predictions, model(batch)])
