# holder: ^count_weights\b
# kind: tensors
# retained: 9109824
# %% setup
import functools
import torch
from torch import nn

torch.manual_seed(0)


def build():
    return nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)).to(DEVICE)


@functools.lru_cache
def count_weights(net):
    return sum(p.numel() for p in net.parameters())


# %% leaky
sizes = []
for fold in range(8):
    net = build()
    sizes.append(count_weights(net))
    del net
# %% fixed
sizes = []
for fold in range(8):
    net = build()
    sizes.append(sum(p.numel() for p in net.parameters()))
    del net
