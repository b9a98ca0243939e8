# holder: ^losses\b
# kind: graph
# retained: 3670044
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gate = x.sigmoid()
        return x * ctx.gate

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gate


lower, upper = nn.Linear(32, 256).to(DEVICE), nn.Linear(256, 10).to(DEVICE)
optimizer = torch.optim.SGD([*lower.parameters(), *upper.parameters()], lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
losses = []
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    loss = F.cross_entropy(upper(Gate.apply(lower(x))), y)
    loss.backward()
    optimizer.step()
    losses.append(loss)
# %% fixed
losses = []
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    loss = F.cross_entropy(upper(Gate.apply(lower(x))), y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
