# holder: ^history\b
# kind: graph
# small: yes
# retained: 28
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
history = []
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    history.append({"step": step, "loss": loss})
# %% fixed
history = []
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    history.append({"step": step, "loss": loss.item()})
