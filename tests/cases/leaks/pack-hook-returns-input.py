# holder: (?i)cycle|garbage|unreachable
# kind: graph
# retained: 8912896
# no_edit_on: cpu cuda
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
for step in range(8):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        level = model(get_batch()[0]).mean().item()
# %% fixed
for step in range(8):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        level = model(get_batch()[0]).mean().item()
