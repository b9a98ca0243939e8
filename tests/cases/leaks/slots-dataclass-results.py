# holder: ^report\b
# kind: graph
# retained: 9093120
# %% setup
from dataclasses import dataclass
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
model.eval()


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


@dataclass(slots=True, frozen=True)
class Result:
    step: int
    confidence: torch.Tensor


# %% leaky
report = []
for step in range(8):
    report.append(Result(step, model(get_batch()[0]).softmax(1).amax(1).mean()))
# %% fixed
report = []
with torch.no_grad():
    for step in range(8):
        report.append(Result(step, model(get_batch()[0]).softmax(1).amax(1).mean()))
