# about: Decoding a batch of latents to images in one go overflows, although autograd is off.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The decoder's full-resolution feature maps scale with the batch; vae.enable_slicing() or decode fewer latents at once.
# mentions: slicing
# after: len(pictures) == 24
# needs: diffusers
# %% setup
import torch
from diffusers import AutoencoderKL

vae = (
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[64, 64, 128, 128],
        sample_size=512,
    )
    .half()
    .cuda()
    .eval()
)
latents = torch.randn(24, 4, 64, 64).half().cuda()
# %% faulty
with torch.no_grad():
    pictures = vae.decode(latents).sample
# %% fixed
vae.enable_slicing()
with torch.no_grad():
    pictures = vae.decode(latents).sample
