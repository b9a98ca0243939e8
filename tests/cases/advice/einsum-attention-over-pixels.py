# A hand-written self-attention block attends over all 16,384 pixels of one image.
# gpus: 2GiB
# raises: OutOfMemoryError
# `energy` is a 16384 x 16384 score matrix, quadratic in the pixel count.
# mentions: scaled_dot_product_attention|quadratic|sdpa|flash
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

device = torch.device("cuda")
feature_map = torch.randn(1, 64, 128, 128, device=device)


# %% faulty
class PixelAttention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.to_qkv = nn.Linear(dim, dim * 3)
        self.scale = dim**-0.5

    def forward(self, fmap):
        tokens = fmap.flatten(2).transpose(1, 2)
        q, k, v = self.to_qkv(tokens).chunk(3, dim=-1)
        energy = torch.einsum("bid,bjd->bij", q, k) * self.scale
        weights = energy.softmax(dim=-1)
        return torch.einsum("bij,bjd->bid", weights, v)


block = PixelAttention(64).to(device)
optim = torch.optim.AdamW(block.parameters(), lr=1e-4)
for i in range(2):
    optim.zero_grad()
    block(feature_map).pow(2).mean().backward()
    optim.step()


# %% fixed
class PixelAttention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.to_qkv = nn.Linear(dim, dim * 3)
        self.scale = dim**-0.5

    def forward(self, fmap):
        tokens = fmap.flatten(2).transpose(1, 2)
        q, k, v = self.to_qkv(tokens).chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]


block = PixelAttention(64).to(device)
optim = torch.optim.AdamW(block.parameters(), lr=1e-4)
for i in range(2):
    optim.zero_grad()
    block(feature_map).pow(2).mean().backward()
    optim.step()
