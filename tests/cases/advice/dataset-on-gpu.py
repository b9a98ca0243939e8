# Every sample of a data set is moved to the GPU while loading, before any training.
# gpus: 2GiB
# raises: OutOfMemoryError
# mentions: samples CPU
# after: STEPS == 4
# %% setup
import torch
from torch import nn

features = torch.randn(2000, 256)  # Shared, to spare the host.
model = nn.Linear(256, 8).cuda()
optimizer = torch.optim.Adam(model.parameters())


def train(samples):
    for sample in samples[:4]:
        optimizer.zero_grad()
        model(sample.to("cuda")).square().mean().backward()
        optimizer.step()


# %% faulty
samples = []
for index in range(1200):
    samples.append(features.to("cuda"))
train(samples)
# %% fixed
samples = [features for index in range(1200)]
train(samples)
