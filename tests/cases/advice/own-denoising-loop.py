# about: A hand-written sampling loop around a diffusers UNet uses more memory at every timestep.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: Autograd is on, so `sample` chains the graph of every UNet call; run the loop under torch.no_grad().
# mentions: no_grad|inference_mode
# needs: diffusers
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from diffusers import DDIMScheduler, UNet2DModel

unet = (
    UNet2DModel(
        sample_size=64,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        add_attention=False,
    )
    .cuda()
    .eval()
)
scheduler = DDIMScheduler()
scheduler.set_timesteps(25)
# %% faulty
sample = torch.randn(4, 3, 64, 64, device="cuda")
for t in scheduler.timesteps:
    noise = unet(sample, t).sample
    sample = scheduler.step(noise, t, sample).prev_sample
# %% fixed
sample = torch.randn(4, 3, 64, 64, device="cuda")
for t in scheduler.timesteps:
    with torch.no_grad():
        noise = unet(sample, t).sample
    sample = scheduler.step(noise, t, sample).prev_sample
