# %% setup
import torch
from torch import nn

torch.manual_seed(0)
rnn = nn.GRU(16, 64).to(DEVICE)
optimizer = torch.optim.SGD(rnn.parameters(), lr=0.01)
# %% healthy
hidden = torch.zeros(1, 64, 64, device=DEVICE)
for step in range(8):
    outputs, hidden = rnn(torch.randn(12, 64, 16, device=DEVICE), hidden.detach())
    loss = outputs.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
