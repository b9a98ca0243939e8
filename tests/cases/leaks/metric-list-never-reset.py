# holder: ^metric\.scores\b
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


class ScoreQuantile:
    def __init__(self):
        self.scores = []

    def update(self, scores):
        self.scores.append(scores.detach())

    def compute(self):
        return torch.cat([s.mean(1) for s in self.scores]).median().item()

    def reset(self):
        self.scores.clear()


metric = ScoreQuantile()
# %% leaky
medians = []
for epoch in range(8):
    with torch.no_grad():
        metric.update(model[:3](get_batch()[0]))
    medians.append(metric.compute())
# %% fixed
medians = []
for epoch in range(8):
    with torch.no_grad():
        metric.update(model[:3](get_batch()[0]))
    medians.append(metric.compute())
    metric.reset()
