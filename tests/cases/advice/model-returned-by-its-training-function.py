# about: `model = fit(model)` assigns the model, but only after its training.
# gpus: 1100MiB
# raises: OutOfMemoryError
# cause: The blocks' activations fill the GPU. `%recompute` must stand before the call, not after it.
# mentions: recompute
# after: STEPS == 2 and "%recompute" in fix.cell
# %% setup
import torch
from torch import nn


def block():
    return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))


net = nn.Sequential(*[block() for _ in range(8)]).cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
rows = torch.randn(12_000, 512, device="cuda")


def fit(model, optimizer):
    for step in range(2):
        optimizer.zero_grad()
        scores = model(rows)
        loss = scores.square().mean()
        if model.training:
            loss.backward()
            optimizer.step()
    return model


# %% faulty
net = fit(net, optimizer)
