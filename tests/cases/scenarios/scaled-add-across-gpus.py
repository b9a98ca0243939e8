# gpus: 4GiB,4GiB
# raises: OutOfMemoryError
# expect: out-of-memory
# mentions: chunked.add_ alpha
# The copy is an argument of a method.
# %% setup
import torch

weights, update = torch.empty(600_000_000, device="cuda:0"), torch.empty(600_000_000, device="cuda:1")
# %% faulty
weights.add_(update.cuda(0), alpha=0.1)
