# holder: (?i)cycle|garbage|unreachable
# kind: graph
# retained: 17465344
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


def layer_means(x, tidy=False):
    outputs = [x]

    def visit(module):
        for child in module.children():
            visit(child)
        if module is not model:
            outputs.append(module(outputs[-1]))

    visit(model)
    if tidy:
        visit = None
    return [o.mean().item() for o in outputs]


# %% leaky
for step in range(8):
    means = layer_means(get_batch()[0])
# %% fixed
for step in range(8):
    means = layer_means(get_batch()[0], tidy=True)
