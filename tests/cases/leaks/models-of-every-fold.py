# holder: ^folds\b
# kind: tensors
# retained: 8388608
# no_edit_on: cpu cuda
# %% setup
import torch
from torch import nn

# %% leaky
folds = []
for fold in range(8):
    net = nn.Linear(512, 512).to(DEVICE)
    score = net(torch.ones(4, 512, device=DEVICE)).mean().item()
    folds.append({"score": score, "model": net})
# %% fixed
folds = []
for fold in range(8):
    net = nn.Linear(512, 512).to(DEVICE)
    score = net(torch.ones(4, 512, device=DEVICE)).mean().item()
    folds.append({"score": score})
