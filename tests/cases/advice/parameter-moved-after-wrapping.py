# about: A learnable offset is sent to the GPU where it is declared, and it never trains.
# gpus: 1GiB
# cause: nn.Parameter(...).cuda() returns a plain non-leaf tensor, so `offset` is not registered and the optimizer never gets it; leave the move to model.cuda().
# mentions: offset regist|leaf|optimi[sz]er|plain.tensor
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

x, y = torch.randn(32, 16).cuda(), torch.randint(3, (32,)).cuda()


# %% faulty
class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(16)).cuda()
        self.out = nn.Linear(16, 3)

    def forward(self, x):
        return self.out(x + self.offset)


model = Shifted().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(6):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()


# %% fixed
class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(16))
        self.out = nn.Linear(16, 3)

    def forward(self, x):
        return self.out(x + self.offset)


model = Shifted().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(6):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
