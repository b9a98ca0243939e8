# holder: ^model\b.*(_forward_hooks|hook)
# kind: tensors
# retained: 4194304
# no_edit_on: cpu cuda
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


class Probe:
    def __init__(self, layer):
        self.handle = layer.register_forward_hook(self.grab)

    def grab(self, module, args, output):
        self.activation = output.detach().clone()


# %% leaky
peaks = []
for step in range(8):
    probe = Probe(model[3])
    model(get_batch()[0])
    peaks.append(probe.activation.max().item())
    del probe
# %% fixed
peaks = []
for step in range(8):
    probe = Probe(model[3])
    model(get_batch()[0])
    peaks.append(probe.activation.max().item())
    probe.handle.remove()
    del probe
