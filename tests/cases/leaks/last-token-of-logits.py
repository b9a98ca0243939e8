# holder: ^next_logits\b
# kind: tensors
# retained: 8388608
# %% setup
import torch
from torch import nn

head = nn.Linear(16, 1024).to(DEVICE).requires_grad_(False)
# %% leaky
next_logits = {}
for step in range(8):
    next_logits[step] = head(torch.ones(4, 64, 16, device=DEVICE))[:, -1]
# %% fixed
next_logits = {}
for step in range(8):
    next_logits[step] = head(torch.ones(4, 64, 16, device=DEVICE))[:, -1].clone()
