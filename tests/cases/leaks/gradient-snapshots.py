# holder: ^snapshots\b
# kind: tensors
# retained: 5242880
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


def train_step():
    x, y = get_batch()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


# %% leaky
snapshots = {}
for step in range(20):
    train_step()
    snapshots[step] = model[2].weight.grad.clone()
# %% fixed
snapshots = {}
for step in range(20):
    train_step()
    snapshots[step] = model[2].weight.grad.norm().item()
