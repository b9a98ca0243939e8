# gpus: 2GiB,2GiB
# expect: freeze-in-forward
# Replicas list no parameters, so the loop in forward does nothing and `a` keeps training.
# %% setup
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(128, 64), nn.Linear(64, 1)

    def forward(self, x):
        for weight in self.a.parameters():
            weight.requires_grad = False
        return self.d(self.c(torch.cat([self.a(x), self.b(x)], 1)))


model = nn.DataParallel(Net()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# %% faulty
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 64).cuda()).mean().backward()
    optimizer.step()
