# about: Supervised fine-tuning with trl and a LoRA adapter.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The activations of 32 rows of 1,024 tokens do not fit, although trl checkpoints by default.
# mentions: per_device_train_batch_size gradient_accumulation_steps SFTConfig
# never: checkpointing=True %recompute bf16=
# after: STEPS == 2
# needs: trl peft
# %% setup
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
config = AutoConfig.from_pretrained(name, num_hidden_layers=2, intermediate_size=6144)
data = Dataset.from_dict({"input_ids": [[5] * 1024] * 64})
# %% faulty
trainer = SFTTrainer(
    model=AutoModelForCausalLM.from_config(config),
    processing_class=tokenizer,
    train_dataset=data,
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=SFTConfig(
        "sft", per_device_train_batch_size=32, num_train_epochs=1, save_strategy="no", dataloader_pin_memory=False
    ),
)
trainer.train()
