# gpus: 1GiB
# raises: OutOfMemoryError
# expect: out-of-memory dominant-module
# mentions: model.head --logits
# The vocabulary-sized softmax alone overflows the GPU; the rest of the model is small.
# %% setup
import torch
import torch.nn.functional as F
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(1000, 32), nn.Linear(32, 32), nn.Tanh())
        self.head = nn.Sequential(nn.Linear(32, 50_000), nn.LogSoftmax(-1))

    def forward(self, tokens):
        return self.head(self.body(tokens))


model = Tagger().cuda()
optimizer = torch.optim.Adam(model.parameters())
tokens, targets = torch.randint(1000, (1536,)).cuda(), torch.randint(50_000, (1536,)).cuda()
# %% faulty
for step in range(2):
    optimizer.zero_grad()
    loss = F.nll_loss(model(tokens), targets)
    loss.backward()
    optimizer.step()
