# A small bf16 language model with LoRA overflows in its loss, where logits over 128,000 tokens are copied to fp32.
# gpus: 2GiB
# raises: OutOfMemoryError
# The logits (tokens x vocabulary) and their fp32 copies in the loss fill the GPU, not the layers; use a chunked or
# fused loss, or fewer tokens per step. Checkpointing the layers does not help.
# mentions: logits float32|fp32
# after: STEPS == 3
# needs: transformers peft
# %% setup
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=128_000,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=4,
    num_attention_heads=4,
    use_cache=False,
)
with torch.device("cuda"):
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")).train()
optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
tokens = torch.randint(128_000, (4, 384)).cuda()
# %% faulty
for step in range(3):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
# %% fixed
for step in range(3):
    for row in tokens.split(1):
        loss = model(input_ids=row, labels=row).loss / len(tokens)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
