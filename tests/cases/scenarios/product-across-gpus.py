# gpus: 4GiB,4GiB
# raises: OutOfMemoryError
# expect: out-of-memory
# mentions: chunked.apply_ overwrites
# The result gets a new name.
# %% setup
import torch

signal, gain = torch.empty(600_000_000, device="cuda:0"), torch.empty(600_000_000, device="cuda:1")
# %% faulty
scaled = signal * gain.to("cuda:0")
