# about: A two-class model fills the GPU part of the way through trainer.predict(), although its logits are tiny.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: The model was loaded with output_hidden_states=True, so the Trainer gathers every layer's states for every row; switch it off or pass ignore_keys=["hidden_states"].
# mentions: hidden.states output_hidden_states|ignore_keys|keys_to_ignore|preprocess_logits_for_metrics|eval_accumulation_steps
# never: eval_batch_size\s*=
# needs: transformers accelerate
# first: result.predictions[0].shape == (800, 2)
# %% setup
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

config = BertConfig(vocab_size=2000, hidden_size=256, intermediate_size=512, num_hidden_layers=4, num_attention_heads=4)
BertForSequenceClassification(config).save_pretrained("sentiment")
test_rows = [{"input_ids": ids, "labels": i % 2} for i, ids in enumerate(torch.randint(1, 2000, (800, 256)))]
settings = TrainingArguments("run", per_device_eval_batch_size=16, report_to="none", disable_tqdm=True)
# %% faulty
model = BertForSequenceClassification.from_pretrained("sentiment", output_hidden_states=True)
trainer = Trainer(model, settings)
result = trainer.predict(test_rows)
print(result.metrics)
# %% fixed
model = BertForSequenceClassification.from_pretrained("sentiment")
trainer = Trainer(model, settings)
result = trainer.predict(test_rows)
print(result.metrics)
