# about: A small language model overflows under no_grad when asked for the one token that follows a long prompt.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The forward pass computes vocabulary-sized logits for all 4,096 positions, though only the last is used; pass logits_to_keep=1.
# mentions: logits|lm_head|vocab logits_to_keep|(last|final).{0,12}(token|position)
# needs: transformers
# %% setup
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

config = Qwen2Config(
    vocab_size=152_064,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
)
model = Qwen2ForCausalLM(config).cuda().eval()
prompt = torch.randint(152_064, (1, 4096)).cuda()
# %% faulty
with torch.no_grad():
    next_token = model(prompt).logits[:, -1].argmax(-1)
# %% fixed
with torch.no_grad():
    next_token = model(prompt, logits_to_keep=1).logits[:, -1].argmax(-1)
