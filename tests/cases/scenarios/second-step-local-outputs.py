# gpus: 4GiB
# raises: OutOfMemoryError
# expect: out-of-memory second-step-growth
# mentions: `logits (in train)`
# The variable from step 1 is a function's.
# %% setup
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.preview = nn.Linear(64, 1), nn.Linear(64, 30_000)

    def forward(self, x):
        return self.score(x), self.preview(x)


model, batch = Net().cuda(), torch.empty(18_000, 64, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model.score(batch).sum().backward()


def train():
    for _ in range(3):
        score, logits = model(batch)
        score.mean().backward()
        optimizer.step()


# %% faulty
train()
