# gpus: 2GiB,2GiB
# raises: RuntimeError
# expect: freeze-in-forward
# A replica's weights are not leaves, so PyTorch refuses with an error that names no cause.
# %% setup
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 1)

    def forward(self, x):
        self.a.weight.requires_grad = False
        return self.b(self.a(x))


model = nn.DataParallel(Net()).cuda()
# %% faulty
model(torch.randn(8, 64).cuda())
