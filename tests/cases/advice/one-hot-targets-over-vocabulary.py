# about: A word-level language model gets through its forward pass, and overflows in its hand-written loss.
# gpus: 2816MiB
# raises: OutOfMemoryError
# cause: F.one_hot builds a tokens x vocabulary int64 tensor, twice the size of the logits; give the class indices to F.cross_entropy.
# mentions: one.hot cross_entropy|CrossEntropyLoss|nll_loss|gather|[Ii]ndices|class.(index|ids|numbers)|[Ii]nteger.(labels|targets)
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

vocabulary = 30000
model = nn.Sequential(nn.Embedding(vocabulary, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, vocabulary)).cuda()
optimizer = torch.optim.Adam(model.parameters())
loader = [torch.randint(vocabulary, (32, 129)) for _ in range(3)]
# %% faulty
for tokens in loader:
    tokens = tokens.cuda()
    optimizer.zero_grad()
    logits = model(tokens[:, :-1]).flatten(0, 1)
    targets = F.one_hot(tokens[:, 1:].flatten(), vocabulary)
    loss = -(targets * logits.log_softmax(-1)).sum(-1).mean()
    loss.backward()
    optimizer.step()
# %% fixed
for tokens in loader:
    tokens = tokens.cuda()
    optimizer.zero_grad()
    logits = model(tokens[:, :-1]).flatten(0, 1)
    loss = F.cross_entropy(logits, tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
