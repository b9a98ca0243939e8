# A language model is loaded for inference in fp32, and its weights alone overflow the GPU.
# gpus: 15GiB
# raises: OutOfMemoryError
# The weights are float32, and would fit in half precision; pass dtype=torch.bfloat16 (or float16).
# mentions: float16
# never: %freeze
# needs: transformers
# %% setup
import torch
from transformers import AutoModelForCausalLM, LlamaConfig


def load(dtype):  # Untouched host pages stand in for a checkpoint, and take no RAM.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=22), dtype=dtype)
    return model.to_empty(device="cpu").eval()


prompt = torch.randint(2000, (1, 32))
# %% faulty
model = load(torch.float32).to("cuda")
with torch.no_grad():
    scores = model(prompt.cuda()).logits
# %% fixed
model = load(torch.bfloat16).to("cuda")
with torch.no_grad():
    scores = model(prompt.cuda()).logits
