# about: A pipeline makes a batch of images, and its two models do not fit beside the work.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The decoder takes all images at once.
# mentions: pipe.vqvae|pipe.vae slicing
# never: %offload accumulate
# after: len(images) == 12
# needs: diffusers
# %% setup
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

vae = AutoencoderKL(
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=[64, 64, 128, 128],
    sample_size=512,
)
unet = UNet2DConditionModel(
    64,
    block_out_channels=[32, 64],
    down_block_types=["DownBlock2D"] * 2,
    up_block_types=["UpBlock2D"] * 2,
    layers_per_block=1,
    cross_attention_dim=32,
)
pipe = StableDiffusionPipeline(
    vae, None, None, unet, DDIMScheduler(steps_offset=1, clip_sample=False), None, None, requires_safety_checker=False
).to("cuda")
del vae, unet
# %% faulty
prompts = torch.randn(12, 8, 32)
images = pipe(prompt_embeds=prompts, num_inference_steps=2, guidance_scale=1, output_type="pt").images
