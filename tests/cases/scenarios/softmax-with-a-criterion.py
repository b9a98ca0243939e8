# gpus: 1GiB
# raises: OutOfMemoryError
# expect: out-of-memory dominant-module
# mentions: model.decoder --logits
# The loss is a module.
# %% setup
import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.decoder = nn.Embedding(1000, 16), nn.Linear(16, 20_000)

    def forward(self, tokens):
        return self.decoder(self.embed(tokens))


model, criterion = Tagger().cuda(), nn.CrossEntropyLoss()
tokens = torch.zeros(4000, dtype=torch.long).cuda()
# %% faulty
criterion(model(tokens), tokens).backward()
