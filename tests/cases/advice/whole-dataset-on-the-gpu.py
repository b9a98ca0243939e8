# about: A small network overflows the GPU before its first step, whatever the batch size.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: All the images are moved to the GPU as float32 before the loader is built; keep the dataset on the host and move one batch at a time.
# mentions: [Dd]ata.?set|images|pixels (CPU|cpu|host) (each|per|one|every|a).batch|batch.by.batch|[Ii]n.batches|[Bb]atches
# never: batch_size\s*=\s*(1|2|4|8|16)\b
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

pixels = torch.randint(256, (4000, 3, 128, 128), dtype=torch.uint8)
labels = torch.randint(10, (4000,))
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
)
model.cuda()
optimizer = torch.optim.Adam(model.parameters())
# %% faulty
dataset = TensorDataset(pixels.to("cuda").float() / 255, labels.to("cuda"))
for x, y in DataLoader(dataset, batch_size=32, shuffle=True):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
# %% fixed
dataset = TensorDataset(pixels, labels)
for x, y in DataLoader(dataset, batch_size=32, shuffle=True):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x.to("cuda").float() / 255), y.to("cuda"))
    loss.backward()
    optimizer.step()
