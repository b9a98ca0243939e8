# about: Gradient checkpointing is switched on, but the model was left in eval mode, where the library skips it.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: Checkpointing only acts in training mode, and the model is in eval mode (as from_pretrained leaves it); call model.train().
# mentions: train\(\)
# never: expandable_segments
# after: STEPS == 3
# needs: transformers
# %% setup
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=1000,
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=12,
    num_attention_heads=8,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config).eval()
model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(1000, (8, 512)).cuda()
# %% faulty
for step in range(3):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
# %% fixed
model.train()
for step in range(3):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
