# gpus: 11GiB
# raises: OutOfMemoryError
# expect: out-of-memory second-step-growth
# mentions: outputs
# Step 1 fits. Step 2's forward runs while `outputs` still holds step 1's; `del outputs` after backward fixes it.
# %% setup
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.score, self.preview = nn.Linear(64, 64), nn.Linear(64, 1), nn.Linear(64, 40_000)

    def forward(self, x):
        hidden = self.body(x)
        return {"score": self.score(hidden), "preview": self.preview(hidden)}


model = Net().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch = torch.randn(40_000, 64).cuda()
# %% faulty
for step in range(5):
    optimizer.zero_grad()
    outputs = model(batch)
    outputs["score"].mean().backward()
    optimizer.step()
