# holder: ^state\b
# kind: graph
# retained: 7471104
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
cell = nn.LSTMCell(32, 128).to(DEVICE)
# %% leaky
state = None
for step in range(8):
    state = cell(torch.randn(256, 32, device=DEVICE), state)
# %% fixed
state = None
with torch.no_grad():
    for step in range(8):
        state = cell(torch.randn(256, 32, device=DEVICE), state)
