# about: An autoencoder is trained as in Lightning's introduction, with the loader from an earlier cell.
# gpus: 740MiB
# raises: OutOfMemoryError
# cause: The activations of a whole batch do not fit.
# mentions: batch_size accumulate_grad_batches
# never: autocast %offload usual step.[23]
# after: STEPS == 2 and train_loader.batch_sampler.batch_size * trainer.accumulate_grad_batches == 64
# needs: lightning
# %% setup
import lightning as L
import torch
from torch import nn, utils


class LitAutoEncoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 192, 3, padding=1), nn.ReLU(), nn.Conv2d(192, 128, 3, padding=1))
        self.decoder = nn.Sequential(nn.GELU(), nn.Conv2d(128, 1, 3, padding=1))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.decoder(self.encoder(batch)).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


autoencoder = LitAutoEncoder()
# %% setup
dataset = torch.rand(128, 1, 80, 80)
train_loader = utils.data.DataLoader(dataset, 64, shuffle=True)
trainer = L.Trainer(max_epochs=1)
# %% faulty
trainer.fit(model=autoencoder, train_dataloaders=train_loader, val_dataloaders=utils.data.DataLoader(dataset[:4], 2))
