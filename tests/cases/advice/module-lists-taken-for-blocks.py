# about: A model with two ModuleLists, which are no blocks themselves.
# gpus: 1200MiB
# raises: OutOfMemoryError
# cause: The six layers' activations.
# mentions: recompute
# after: STEPS == 2 and "2 blocks" not in str(fix)
# %% setup
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)) for _ in range(6)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(256) for _ in range(6))

    def forward(self, x):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(layer(x))
        return x


model, rows = Net().cuda(), torch.randn(12_000, 256, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% faulty
for step in range(2):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
