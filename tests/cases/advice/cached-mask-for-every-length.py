# A helper caches a causal mask for each sequence length, and a plain loop with no model asks for many lengths.
# gpus: 2GiB
# raises: OutOfMemoryError
# The cache on `causal_mask` keeps a mask on the GPU for every length; bound the cache or drop it.
# mentions: causal_mask|lru_cache|maxsize
# after: len(visible) == 40
# %% setup
import torch
from functools import cache, lru_cache

device = torch.device("cuda")


# %% faulty
@cache
def causal_mask(n):
    return torch.full((n, n), float("-inf"), device=device).triu_(1)


visible = []
for seq_len in range(4000, 4040):
    mask = causal_mask(seq_len)
    visible.append(int((mask[-1] == 0).sum()))


# %% fixed
@lru_cache(maxsize=2)
def causal_mask(n):
    return torch.full((n, n), float("-inf"), device=device).triu_(1)


visible = []
for seq_len in range(4000, 4040):
    mask = causal_mask(seq_len)
    visible.append(int((mask[-1] == 0).sum()))
