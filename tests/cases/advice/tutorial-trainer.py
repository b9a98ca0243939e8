# about: A text classifier is fine-tuned as in the library's guide, with one cell for each object.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: The activations of 32 long rows do not fit.
# mentions: (activation|gradient)_checkpointing per_device_train_batch_size gradient_accumulation_steps
# never: %recompute %offload autocast fp16=
# after: STEPS == 2 and trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps == 32 and len(trainer.callback_handler.callbacks) == CALLBACKS
# needs: transformers datasets
# %% setup
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, BertConfig, Trainer, TrainerCallback, TrainingArguments

data = Dataset.from_dict({"input_ids": [[5] * 512] * 64, "labels": [0, 1] * 32})
config = BertConfig(num_hidden_layers=4, hidden_size=512, num_attention_heads=8, vocab_size=1000)
model = AutoModelForSequenceClassification.from_config(config)
# %% setup
training_args = TrainingArguments(
    output_dir="classifier",
    per_device_train_batch_size=32,  # As in the paper.
    num_train_epochs=1,
    bf16=True,
    save_strategy="no",
    dataloader_pin_memory=False,
)
# %% setup
trainer = Trainer(model=model, args=training_args, train_dataset=data)
trainer.add_callback(TrainerCallback())
CALLBACKS = len(trainer.callback_handler.callbacks)
# %% faulty
trainer.train()
