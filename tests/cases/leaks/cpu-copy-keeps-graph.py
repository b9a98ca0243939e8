# holder: ^on_host\b
# kind: graph
# retained: 8847360
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
on_host = []
for step in range(8):
    x, y = get_batch()
    on_host += [(model(x).softmax(1).cpu(), y.cpu())]
# %% fixed
on_host = []
for step in range(8):
    x, y = get_batch()
    on_host += [(model(x).softmax(1).detach().cpu(), y.cpu())]
