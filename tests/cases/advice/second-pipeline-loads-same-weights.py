# about: An image-to-image pipeline is loaded beside the text-to-image one from the same checkpoint, and does not fit.
# gpus: 768MiB
# raises: OutOfMemoryError
# cause: `text2img` already holds these weights on the GPU, and from_pretrained makes a second copy; build the second pipeline from the first one's components (or from_pipe).
# mentions: text2img from_pipe|\.components|[Ss]har(e|ing)\b|[Rr]e-?us(e|ing)
# never: no.variable.reaches smaller.batch
# needs: diffusers
# first: img2img.unet is text2img.unet and len(refined) == 1
# %% setup
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    StableDiffusionImg2ImgPipeline,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)

absent = dict(text_encoder=None, tokenizer=None, safety_checker=None, feature_extractor=None)
StableDiffusionPipeline(
    vae=AutoencoderKL(block_out_channels=[32]),
    unet=UNet2DConditionModel(
        16,
        block_out_channels=[256, 640],
        down_block_types=["DownBlock2D"] * 2,
        up_block_types=["UpBlock2D"] * 2,
        layers_per_block=1,
        cross_attention_dim=32,
    ),
    scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
    requires_safety_checker=False,
    **absent,
).save_pretrained("small-diffusion")
text2img = StableDiffusionPipeline.from_pretrained("small-diffusion", **absent).to("cuda")
prompt = torch.randn(1, 8, 32)
options = dict(prompt_embeds=prompt, num_inference_steps=4, guidance_scale=1, output_type="pt")
draft = text2img(**options).images
# %% faulty
img2img = StableDiffusionImg2ImgPipeline.from_pretrained("small-diffusion", **absent).to("cuda")
refined = img2img(image=draft, strength=0.5, **options).images
# %% fixed
img2img = StableDiffusionImg2ImgPipeline(**text2img.components, requires_safety_checker=False)
refined = img2img(image=draft, strength=0.5, **options).images
