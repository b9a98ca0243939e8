# holder: ^val_losses\b
# kind: graph
# retained: 9040000
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


def train_step():
    x, y = get_batch()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


# %% leaky
for step in range(12):
    train_step()
val_losses = []
for step in range(8):
    x, y = get_batch()
    val_losses.append(F.cross_entropy(model(x), y))
# %% fixed
for step in range(12):
    train_step()
val_losses = []
for step in range(8):
    x, y = get_batch()
    val_losses.append(F.cross_entropy(model(x), y).item())
