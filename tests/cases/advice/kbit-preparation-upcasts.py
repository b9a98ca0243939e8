# about: A bf16 model that fits the GPU overflows while it is being prepared for LoRA.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: prepare_model_for_kbit_training casts every unquantized weight to float32, doubling this model; drop the call.
# mentions: prepare_model_for_kbit_training float32|fp32|upcast|32.bit
# needs: peft
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=8000, hidden_size=1024, intermediate_size=4096, num_hidden_layers=17, num_attention_heads=8
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
ids = torch.randint(8000, (1, 32), device="cuda")
# %% faulty
model = prepare_model_for_kbit_training(model)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
for step in range(2):
    optimizer.zero_grad()
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
# %% fixed
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
for step in range(2):
    optimizer.zero_grad()
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
