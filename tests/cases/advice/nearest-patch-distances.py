# about: An anomaly detector looks up each patch's nearest neighbour in a small memory bank, and one image overflows the GPU.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The subtraction in `all_distances` makes a patches x bank x features tensor and the square makes another; use torch.cdist, or work in chunks.
# mentions: all_distances|broadcast|expand\b|pairwise|784.{1,4}1,?200 cdist|chunk|split|slices|pieces|matmul
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

bank = torch.randn(1200, 384, device="cuda")
test_images = [torch.randn(784, 384) for _ in range(3)]


# %% faulty
def all_distances(queries, keys):
    shape = (len(queries), len(keys), keys.size(1))
    return ((queries[:, None].expand(shape) - keys[None].expand(shape)) ** 2).sum(-1).sqrt()


scores = []
for patches in test_images:
    nearest = all_distances(patches.cuda(), bank).min(dim=1).values
    scores.append(nearest.max().item())


# %% fixed
def all_distances(queries, keys):
    return torch.cdist(queries, keys)


scores = []
for patches in test_images:
    nearest = all_distances(patches.cuda(), bank).min(dim=1).values
    scores.append(nearest.max().item())
