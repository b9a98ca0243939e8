# The cell that builds the model is run again, and the old model is still on the GPU while the new one is made.
# gpus: 2GiB
# raises: OutOfMemoryError
# `model` still holds the first copy until the assignment finishes; delete it before building the second.
# mentions: `model`|gpufree.model
# after: model.num_parameters() > 5e8
# needs: transformers
# %% setup
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=8000, hidden_size=2048, intermediate_size=5504, num_hidden_layers=10, num_attention_heads=16
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
# %% faulty
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
# %% fixed
del model
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
