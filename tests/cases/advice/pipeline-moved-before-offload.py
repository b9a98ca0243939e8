# about: CPU offloading is switched on for a pipeline that is too large for the GPU, and it overflows before making any image.
# gpus: 640MiB
# raises: OutOfMemoryError
# cause: pipe.to("cuda") puts every weight on the GPU before offloading can act; drop that call and leave the moves to the offload hooks.
# mentions: offload \.to\(|to\(.cuda ([Rr]emov|[Dd]rop|[Dd]elet|[Ww]ithout|[Ii]nstead|[Ss]kip|[Ll]eave|[Rr]eplac|[Oo]mit|not.(call|move))
# needs: diffusers accelerate
# first: len(images) == 1
# %% setup
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

unet = UNet2DModel(
    sample_size=32,
    block_out_channels=(128, 384, 768),
    down_block_types=("DownBlock2D",) * 3,
    up_block_types=("UpBlock2D",) * 3,
)
DDIMPipeline(unet, DDIMScheduler()).save_pretrained("faces")
del unet
# %% faulty
pipe = DDIMPipeline.from_pretrained("faces")
pipe = pipe.to("cuda")
pipe.enable_sequential_cpu_offload()
images = pipe(num_inference_steps=2, output_type="np").images
# %% fixed
pipe = DDIMPipeline.from_pretrained("faces")
pipe.enable_sequential_cpu_offload()
images = pipe(num_inference_steps=2, output_type="np").images
