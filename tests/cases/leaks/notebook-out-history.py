# holder: ^(Out\b|_oh\b|_+$|_\d+\b)
# kind: graph
# retained: 9076736
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
logits = model(get_batch(2048)[0])
logits
# %% leaky
logits = model(get_batch(2048)[0])
logits
# %% leaky
del logits
# %% fixed
for attempt in range(2):
    logits = model(get_batch(2048)[0])
    print(logits)
del logits
