# about: Generating for many prompts at once fills the GPU with the key-value cache, some way into the answer.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The key-value cache grows with prompts x tokens; generate for fewer prompts at once, fewer tokens, or offload the cache.
# mentions: key.value|KV
# never: accumulate restart
# after: answers.shape == (1024, 64)
# needs: transformers
# %% setup
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=1000,
    hidden_size=1024,
    intermediate_size=1024,
    num_hidden_layers=8,
    num_attention_heads=8,
    eos_token_id=None,
    pad_token_id=0,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
prompts = torch.randint(1, 1000, (1024, 16))  # Left on the CPU, so that generate() stops on stand-in GPUs.
# %% faulty
answers = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=48, do_sample=False)
# %% fixed
answers = [
    model.generate(part, attention_mask=torch.ones_like(part), max_new_tokens=48, do_sample=False)
    for part in prompts.split(512)
]
