# gpus: 1GiB,1GiB
# expect: freeze-in-forward
# mentions: model.module.encoder
# The loop is in a function that does not know the module's name.
# %% setup
import torch
from torch import nn


def fix_weights(part):
    for weight in part.parameters():
        weight.requires_grad = False


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        fix_weights(self.encoder)
        return self.decoder(self.encoder(x))


model = nn.DataParallel(Net()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# %% faulty
for _ in range(2):
    model(torch.ones(8, 8).cuda()).sum().backward()
    optimizer.step()
