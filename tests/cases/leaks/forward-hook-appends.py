# holder: ^activations\b
# kind: graph
# retained: 4194304
# no_edit_on: cpu
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


activations = []


def remember(module, args, output):
    activations.append(output)


handle = model[3].register_forward_hook(remember)
# %% leaky
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    dead_units = (activations[-1] == 0).float().mean().item()
# %% fixed
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    dead_units = (activations.pop().detach() == 0).float().mean().item()
