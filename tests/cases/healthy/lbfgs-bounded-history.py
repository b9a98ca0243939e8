# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, history_size=4)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


x, y = get_batch(128)


# %% healthy
def closure():
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y) + 1e-3 * sum(p.square().sum() for p in model.parameters())
    loss.backward()
    return loss


for step in range(8):
    loss = optimizer.step(closure)
