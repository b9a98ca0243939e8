# holder: ^model\b.*running_(mean|var)
# kind: graph
# small: yes
# retained: 240
# %% setup
# Small: no activations stay alive, only tiny tensors and graph nodes (about 8200 bytes of host heap per step).
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def track(self, mean, var):
        self.running_mean = 0.9 * self.running_mean + 0.1 * mean
        self.running_var = 0.9 * self.running_var + 0.1 * var

    def forward(self, x):
        mean, var = x.mean(0), x.var(0)
        self.track(mean, var)
        return (x - mean) / (var + 1e-5).sqrt()


model = nn.Sequential(nn.Linear(32, 256), Norm(256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
# %% fixed
Norm.track = torch.no_grad()(Norm.track)
for step in range(8):
    x, y = get_batch()
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
