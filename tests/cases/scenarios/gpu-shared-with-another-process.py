# gpus: 11GiB
# foreign: 9GiB
# raises: OutOfMemoryError
# fixed_by: stopping the other process, in test_out_of_memory.py
# expect: out-of-memory other-process
# mentions: 3999001
# The notebook is not at fault: another process holds most of the GPU.
# %% setup
import torch

# %% faulty
table = torch.zeros(30_000, 30_000, device="cuda")
