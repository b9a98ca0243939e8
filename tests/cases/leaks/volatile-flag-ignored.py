# holder: ^clip_features\b
# kind: graph
# retained: 8847360
# %% setup
from torch.autograd import Variable
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


# %% leaky
clip_features = {}
for step in range(8):
    clip = Variable(get_batch()[0], volatile=True)
    clip_features[f"clip-{step}"] = model(clip).mean(0)
# %% fixed
clip_features = {}
with torch.no_grad():
    for step in range(8):
        clip = get_batch()[0]
        clip_features[f"clip-{step}"] = model(clip).mean(0)
