# about: A small model built on nn.MultiheadAttention overflows on sequences of 3,000 steps.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: need_weights defaults to True, so each layer builds the length-by-length attention weights that the caller discards; pass need_weights=False.
# mentions: need_weights
# after: STEPS == 3
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

loader = [(torch.randn(4, 3000, 256), torch.randn(4, 3000, 1)) for _ in range(3)]


# %% faulty
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(256, 8, batch_first=True)
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        mixed, _ = self.attention(x, x, x)
        return self.norm(x + mixed)


model = nn.Sequential(*[Block() for _ in range(4)], nn.Linear(256, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for series, targets in loader:
    optimizer.zero_grad()
    loss = F.mse_loss(model(series.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()


# %% fixed
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(256, 8, batch_first=True)
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        mixed, _ = self.attention(x, x, x, need_weights=False)
        return self.norm(x + mixed)


model = nn.Sequential(*[Block() for _ in range(4)], nn.Linear(256, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for series, targets in loader:
    optimizer.zero_grad()
    loss = F.mse_loss(model(series.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()
