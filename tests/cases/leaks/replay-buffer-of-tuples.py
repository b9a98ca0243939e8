# holder: ^agent\.memory\b
# kind: graph
# retained: 9040000
# %% setup
from collections import namedtuple
from types import SimpleNamespace
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)


def get_batch(n=512):
    return torch.randn(n, 32, device=DEVICE), torch.randint(10, (n,), device=DEVICE)


Transition = namedtuple("Transition", "state value reward")
agent = SimpleNamespace(policy=model, memory=[])
# %% leaky
for step in range(8):
    state = get_batch()[0]
    agent.memory.append(Transition(state, agent.policy(state).amax(1), 1.0))
# %% fixed
for step in range(8):
    state = get_batch()[0]
    agent.memory.append(Transition(state, agent.policy(state).amax(1).detach(), 1.0))
