# holder: ^optimizer\.state\b
# kind: graph
# retained: 2151048
# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


class RelativeSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["velocity"] = 0.9 * state.get("velocity", 0.0) + p.grad / loss
                p.data -= group["lr"] * state["velocity"].data
        return loss


optimizer = RelativeSGD(model.parameters(), lr=0.01)
# %% leaky
for step in range(8):
    x, y = get_batch()

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
# %% fixed
for step in range(8):
    x, y = get_batch()

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
