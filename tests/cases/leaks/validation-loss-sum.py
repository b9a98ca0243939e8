# holder: ^val_loss\b
# kind: graph
# retained: 9039904
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
val_loss = 0.0
for step in range(8):
    x, y = get_batch()
    val_loss += F.cross_entropy(model(x), y)
print(f"validation loss {val_loss.item() / 8:.3f}")
# %% fixed
val_loss = 0.0
with torch.no_grad():
    for step in range(8):
        x, y = get_batch()
        val_loss += F.cross_entropy(model(x), y)
print(f"validation loss {val_loss.item() / 8:.3f}")
