# %% setup
import torch
from torch import nn


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 128)

    def forward(self, inputs, hidden=None):
        for x in inputs:
            hidden = self.cell(x, hidden)
        return hidden


model = Unrolled().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% healthy
for step in range(6):
    loss = model(torch.randn(20, 64, 16, device=DEVICE)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
prediction = model(torch.randn(20, 64, 16, device=DEVICE))
