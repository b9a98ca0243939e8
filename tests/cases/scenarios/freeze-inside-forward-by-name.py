# gpus: 1GiB,1GiB
# expect: freeze-in-forward
# mentions: model.module.encoder
# avoids: model.module`
# A condition picks the parameters, so the fix must not freeze the whole model.
# %% setup
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        for name, weight in self.named_parameters():
            if name.startswith("encoder."):
                weight.requires_grad_(False)
        return self.decoder(self.encoder(x))


model = nn.DataParallel(Net()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# %% faulty
for _ in range(2):
    model(torch.ones(8, 8).cuda()).sum().backward()
    optimizer.step()
