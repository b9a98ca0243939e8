# about: A loss with in-batch negatives under Trainer. Accumulation changes it.
# needs: transformers accelerate
# gpus: 900MiB
# raises: OutOfMemoryError
# cause: Activations. A smaller batch has fewer negatives, so accumulation changes the loss and must say so.
# mentions: activation|batch
# never: stays\s1,024\.(?!\sThat\schanges)
# after: not ("gradient_accumulation_steps" in fix.cell and "changes the numbers" not in str(fix))
# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Embedding(100, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 64))

    def forward(self, left, right):
        scores = self.encode(left).mean(1) @ self.encode(right).mean(1).T
        return {"loss": F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))}


model = Matcher()
pairs = [{"left": torch.ones(48, dtype=torch.long), "right": torch.ones(48, dtype=torch.long)}] * 2048
# %% faulty
args = TrainingArguments(
    "out", per_device_train_batch_size=1024, num_train_epochs=1, report_to="none", save_strategy="no"
)
Trainer(model, args, train_dataset=pairs).train()
# %% fixed
gpumagic.recompute(model.encode)
args = TrainingArguments(
    "out", per_device_train_batch_size=1024, num_train_epochs=1, report_to="none", save_strategy="no", bf16=True
)
Trainer(model, args, train_dataset=pairs).train()
