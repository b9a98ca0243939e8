# holder: ^checkpoint\b
# kind: tensors
# retained: 4374568
# %% setup
import io
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
saved = io.BytesIO()
torch.save({"model": model.state_dict(), "step": 100}, saved)


def get_batch(n=16):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
saved.seek(0)
checkpoint = torch.load(saved, map_location=DEVICE)
model.load_state_dict(checkpoint["model"])
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
# %% fixed
saved.seek(0)
checkpoint = torch.load(saved, map_location=DEVICE)
model.load_state_dict(checkpoint["model"])
del checkpoint
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
