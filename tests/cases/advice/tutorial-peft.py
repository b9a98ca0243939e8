# about: Every weight of a language model is to be trained, and they do not fit with their gradients and Adam's state.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: No batch size helps. It takes LoRA.
# mentions: LoRA QLoRA no.batch.size GiB
# never: gradient_accumulation_steps %offload
# needs: peft
# %% setup
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=1000, hidden_size=2048, intermediate_size=8192, num_hidden_layers=4, num_attention_heads=16
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (4, 64))]
# %% faulty
args = TrainingArguments(
    "run", per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no", dataloader_pin_memory=False
)
trainer = Trainer(model, args, train_dataset=rows)
trainer.train()
