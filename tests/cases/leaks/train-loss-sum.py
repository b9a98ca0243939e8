# holder: ^running_loss\b
# kind: graph
# small: yes
# retained: 4
# %% setup
# Small: no activations stay alive, only tiny tensors and graph nodes (about 7700 bytes of host heap per step).
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
running_loss = 0.0
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    running_loss += loss
# %% fixed
running_loss = 0.0
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    running_loss += loss.item()
