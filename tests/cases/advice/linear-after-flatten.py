# A recurrent encoder's whole output is flattened into one Linear, whose weights, gradient and moments overflow the
# GPU.
# gpus: 2GiB
# raises: OutOfMemoryError
# `model.project` has 76,800 inputs and 115 million weights; pool before it or make it smaller. The batch is irrelevant.
# mentions: model\.project
# never: smaller.batch
# %% setup
import torch
from torch import nn


class Matcher(nn.Module):
    def __init__(self, pooled):
        super().__init__()
        self.pooled = pooled
        self.words = nn.Embedding(5000, 128)
        self.reader = nn.GRU(128, 192, batch_first=True, bidirectional=True)
        self.project = nn.Linear(384 if pooled else 384 * 200, 1500)
        self.out = nn.Linear(1500, 32)

    def forward(self, ids):
        states = self.reader(self.words(ids))[0]
        return self.out(self.project(states.mean(1) if self.pooled else states.flatten(1)).relu())


left, right = torch.randint(5000, (2, 4, 200)).cuda()
# %% faulty
with torch.device("cuda"):
    model = Matcher(pooled=False)
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    (model(left) - model(right)).square().mean().backward()
    optimizer.step()
# %% fixed
with torch.device("cuda"):
    model = Matcher(pooled=True)
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    (model(left) - model(right)).square().mean().backward()
    optimizer.step()
