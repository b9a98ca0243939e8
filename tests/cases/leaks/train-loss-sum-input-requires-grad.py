# holder: ^running_loss\b
# kind: graph
# retained: 7340036
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 32), nn.ReLU(), nn.Linear(32, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch():
    return torch.randn(128, 1024, device=DEVICE).requires_grad_(), torch.randint(10, (128,), device=DEVICE)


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
