# about: One long sequence overflows because eager attention builds a length-by-length score matrix for each head.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: Eager attention materialises (1, 16, 4096, 4096) scores; switch to sdpa. The batch is already 1.
# mentions: sdpa 4096|4,096
# never: smaller.batch
# after: STEPS == 2
# needs: transformers
# %% setup
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

config = Qwen2Config(
    vocab_size=2000,
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=4,
    num_attention_heads=16,
    num_key_value_heads=16,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager").train()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(2000, (1, 4096)).cuda()
# %% faulty
for step in range(2):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
# %% fixed
model.set_attn_implementation("sdpa")
for step in range(2):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
