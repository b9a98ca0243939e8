# about: A LightningModule gathers step results for an epoch average, and the GPU fills during the first epoch.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: Each entry of `self.step_outputs` holds the input batch on the GPU until the epoch ends; keep only the loss.
# mentions: step_outputs
# needs: lightning
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import lightning as L
from torch.utils.data import DataLoader

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
loader = DataLoader([torch.randn(1024, 8192)] * 40, batch_size=None)  # One shared batch, to spare the host.


# %% faulty
class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8192, 2)
        self.step_outputs = []

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.step_outputs.append({"loss": loss.detach(), "x": batch})
        return loss

    def on_train_epoch_end(self):
        self.epoch_loss = torch.stack([out["loss"] for out in self.step_outputs]).mean().item()
        self.step_outputs.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


model = Scorer()
trainer = L.Trainer(max_epochs=1, accelerator="gpu", devices=1, **quiet)
trainer.fit(model, loader)


# %% fixed
class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8192, 2)
        self.step_outputs = []

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.step_outputs.append({"loss": loss.detach()})
        return loss

    def on_train_epoch_end(self):
        self.epoch_loss = torch.stack([out["loss"] for out in self.step_outputs]).mean().item()
        self.step_outputs.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


model = Scorer()
trainer = L.Trainer(max_epochs=1, accelerator="gpu", devices=1, **quiet)
trainer.fit(model, loader)
