# about: A U-Net is trained with the script's default batch size, which the GPU cannot hold.
# gpus: 840MiB
# raises: OutOfMemoryError
# cause: Saved activations of a batch of 10 full-size images; use a smaller batch (or mixed precision, or smaller images).
# mentions: activation batch|rows
# after: seen == 40 and STEPS >= 4 and all(each.cost != "numbers" for each in fix.changes)
# %% setup
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

device = torch.device("cuda")


@dataclass
class Config:
    epochs: int = 2
    batch_size: int = 10
    lr: float = 0.01


class Cars(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, i):
        return {"image": torch.rand(3, 128, 192), "mask": (torch.rand(1, 128, 192) > 0.5).float()}


def block(a, b):
    return nn.Sequential(
        nn.Conv2d(a, b, 3, padding=1),
        nn.BatchNorm2d(b),
        nn.ReLU(inplace=True),
        nn.Conv2d(b, b, 3, padding=1),
        nn.BatchNorm2d(b),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, widths=(48, 96, 192, 384)):
        super().__init__()
        self.down = nn.ModuleList(block(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.up = nn.ModuleList(block(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1], strict=False))
        self.out = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x):
        skips = []
        for i, stage in enumerate(self.down):
            x = stage(nn.functional.max_pool2d(x, 2) if i else x)
            skips.append(x)
        skips.pop()
        for stage in self.up:
            x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = stage(torch.cat([skips.pop(), x], 1))
        return self.out(x)


def train_net(net, cfg):
    loader = DataLoader(Cars(), batch_size=cfg.batch_size, shuffle=True)
    optimizer = torch.optim.SGD(net.parameters(), lr=cfg.lr, momentum=0.9)
    criterion = nn.BCEWithLogitsLoss()
    seen = 0
    for epoch in range(cfg.epochs):
        net.train()
        total = 0.0
        for batch in loader:
            images, masks = batch["image"].to(device), batch["mask"].to(device)
            loss = criterion(net(images), masks)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            seen += len(images)
        print(f"epoch {epoch}: {total / len(loader):.4f}")
    return seen


# %% faulty
net = UNet().to(device)
seen = train_net(net, Config(epochs=2, batch_size=10))
# %% fixed
net = UNet().to(device)
seen = train_net(net, Config(epochs=2, batch_size=2))
