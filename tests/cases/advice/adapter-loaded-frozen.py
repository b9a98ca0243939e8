# about: A saved LoRA adapter is loaded for more training, but loads frozen by default, and the Trainer runs without changing anything.
# cause: No parameter requires a gradient, as PeftModel.from_pretrained freezes the adapter; pass is_trainable=True.
# mentions: is_trainable
# after: learned(model)
# needs: peft
# %% setup
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=200, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, use_cache=False
)
get_peft_model(
    LlamaForCausalLM(config), LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM")
).save_pretrained("adapter", save_embedding_layers=False)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(200, (16, 16))]
settings = TrainingArguments(
    "run",
    max_steps=4,
    per_device_train_batch_size=4,
    gradient_checkpointing=True,
    use_cpu=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)


def learned(model):
    return any(bool(p.any()) for name, p in model.named_parameters() if "lora_B" in name)


# %% faulty
model = PeftModel.from_pretrained(LlamaForCausalLM(config), "adapter")
trainer = Trainer(model, settings, train_dataset=rows)
trainer.train()
print("adapter learned:", learned(model))
# %% fixed
model = PeftModel.from_pretrained(LlamaForCausalLM(config), "adapter", is_trainable=True)
trainer = Trainer(model, settings, train_dataset=rows)
trainer.train()
print("adapter learned:", learned(model))
