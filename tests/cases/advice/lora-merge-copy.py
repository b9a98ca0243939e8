# about: LoRA training fits, but saving a checkpoint deep-copies the model on the GPU in order to merge the adapter.
# needs: transformers peft
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: copy.deepcopy(model) in save_model makes a second set of base weights on the GPU; save only the adapter, or merge on the CPU.
# mentions: deepcopy|copy save_model
# after: STEPS == 4 and all(any(p.suffix == ".safetensors" for p in (out / f"step-{s}").iterdir()) for s in (2, 4))
# %% setup
import copy
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=8000, hidden_size=1536, intermediate_size=4096, num_hidden_layers=8, num_attention_heads=12
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
loader = DataLoader(torch.randint(8000, (4, 48)), batch_size=1)


def save_model(model, folder):
    merged = copy.deepcopy(model)
    merged = merged.merge_and_unload()
    merged.save_pretrained(folder)


# %% faulty
out = Path(tempfile.mkdtemp(dir="."))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
model.train()
for step, ids in enumerate(loader, 1):
    ids = ids.cuda()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0:
        save_model(model, out / f"step-{step}")
# %% fixed
out = Path(tempfile.mkdtemp(dir="."))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
model.train()
for step, ids in enumerate(loader, 1):
    ids = ids.cuda()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0:
        model.save_pretrained(out / f"step-{step}")
