# about: A hand-written graph attention layer builds the features of every pair of nodes.
# gpus: 3GiB
# raises: OutOfMemoryError
# cause: Each head saves an N x N x 2F tensor of all node pairs; score the two halves separately and add by broadcasting (or work on edges). There is no batch to cut.
# mentions: pairs|square|quadratic|2708.{1,5}2708
# never: smaller\sbatch,\ssuch
# after: STEPS == 3 and output.shape == (2708, 7)
# %% setup
import torch
import torch.nn.functional as F
from torch import nn


class Head(nn.Module):
    def __init__(self, size_in, size_out):
        super().__init__()
        self.project = nn.Linear(size_in, size_out, bias=False)
        self.score = nn.Linear(2 * size_out, 1, bias=False)

    def scores(self, h):
        n = len(h)
        pairs = torch.cat([h[:, None].expand(n, n, -1), h[None].expand(n, n, -1)], dim=2)
        return self.score(pairs).squeeze(2)

    def forward(self, x, adjacency):
        h = self.project(x)
        weights = F.leaky_relu(self.scores(h), 0.2).masked_fill(adjacency == 0, -1e9).softmax(1)
        return F.dropout(weights, 0.6, self.training) @ h


class GraphNet(nn.Module):
    def __init__(self, features, classes, hidden=8, heads=8):
        super().__init__()
        self.heads = nn.ModuleList(Head(features, hidden) for _ in range(heads))
        self.last = Head(hidden * heads, classes)

    def forward(self, x, adjacency):
        x = F.elu(torch.cat([head(x, adjacency) for head in self.heads], dim=1))
        return self.last(x, adjacency).log_softmax(1)


features = torch.rand(2708, 1433).cuda()
adjacency = (torch.rand(2708, 2708) < 0.002).float().cuda()
labels = torch.randint(7, (2708,)).cuda()
model = GraphNet(1433, 7).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
# %% faulty
for epoch in range(3):
    model.train()
    optimizer.zero_grad()
    output = model(features, adjacency)
    loss = F.nll_loss(output[:140], labels[:140])
    loss.backward()
    optimizer.step()


# %% fixed
def scores(self, h):
    left, right = self.score.weight.chunk(2, dim=1)
    return h @ left.T + (h @ right.T).T


Head.scores = scores
for epoch in range(3):
    model.train()
    optimizer.zero_grad()
    output = model(features, adjacency)
    loss = F.nll_loss(output[:140], labels[:140])
    loss.backward()
    optimizer.step()
