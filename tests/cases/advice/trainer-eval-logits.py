# about: With compute_metrics set, Trainer.evaluate() joins every batch's vocabulary-sized logits on the GPU.
# gpus: 740MiB
# raises: OutOfMemoryError
# cause: Trainer keeps all evaluation logits for compute_metrics; reduce them with preprocess_logits_for_metrics (or eval_accumulation_steps, batch_eval_metrics). A smaller batch does not help.
# mentions: logits preprocess_logits_for_metrics|eval_accumulation_steps|batch_eval_metrics
# never: expandable_segments chunked
# after: metrics["eval_rows"] == 160
# needs: transformers
# %% setup
import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

model = BertForMaskedLM(
    BertConfig(vocab_size=7_500, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128)
)
held_out = [{"input_ids": ids, "labels": ids} for ids in torch.randint(7_500, (160, 128))]


def score(result):
    return {"rows": len(result.predictions)}


settings = dict(
    output_dir="run", per_device_eval_batch_size=4, report_to="none", disable_tqdm=True, dataloader_pin_memory=False
)
# %% faulty
trainer = Trainer(model, TrainingArguments(**settings), eval_dataset=held_out, compute_metrics=score)
metrics = trainer.evaluate()
# %% fixed
trainer = Trainer(
    model,
    TrainingArguments(**settings),
    eval_dataset=held_out,
    compute_metrics=score,
    preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
)
metrics = trainer.evaluate()
