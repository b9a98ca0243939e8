# holder: ^metric\.preds\b
# kind: tensors
# retained: 4194304
# needs: torchmetrics
# no_edit_on: cpu
# %% setup
from torchmetrics.regression import SpearmanCorrCoef
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


metric = SpearmanCorrCoef(num_outputs=256).to(DEVICE)
target = torch.ones(512, 256, device=DEVICE)
# %% leaky
with torch.no_grad():
    for step in range(8):
        metric.update(model[:3](get_batch()[0]), target)
        updates = metric.update_count
# %% fixed
with torch.no_grad():
    for step in range(8):
        metric.update(model[:3](get_batch()[0]), target)
        metric.reset()
