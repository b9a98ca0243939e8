# about: Weights, gradients and both of Adam's moments fit the GPU, and optimizer.step() still overflows.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The default foreach implementation makes a temporary as large as all the weights together; pass fused=True or foreach=False.
# mentions: foreach\s*=\s*False|fused\s*=\s*True
# never: earlier.run smaller.batch
# after: STEPS == 3
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

with torch.device("cuda"):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(24)])
loader = [(torch.randn(16, 2048), torch.randn(16, 2048)) for _ in range(3)]
# %% faulty
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for features, targets in loader:
    optimizer.zero_grad()
    loss = F.mse_loss(model(features.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()
# %% fixed
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)
for features, targets in loader:
    optimizer.zero_grad()
    loss = F.mse_loss(model(features.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()
