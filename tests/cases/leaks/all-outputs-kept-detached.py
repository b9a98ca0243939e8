# holder: ^all_maps\b
# kind: tensors
# retained: 4194304
# no_edit_on: cpu
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
all_maps = []
with torch.no_grad():
    for step in range(8):
        all_maps.append(model[:4](get_batch()[0]))
mean_activation = sum(m.mean().item() for m in all_maps) / len(all_maps)
# %% fixed
means = []
with torch.no_grad():
    for step in range(8):
        means.append(model[:4](get_batch()[0]).mean().item())
mean_activation = sum(means) / len(means)
