# about: Training on crops fits; validation of one image at a time stacks all its sliding windows in one batch.
# needs: torchvision
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: predict() sends all 21 windows of an image through the network together; send them one at a time (the config has a switch).
# mentions: 21|windows batch|--rows
# after: STEPS == 2 and checked == 2
# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18

cfg = {"classes": 19, "crop": 512, "stride": 256, "windows_together": True}


class Segmenter(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.backbone = nn.Sequential(*list(resnet18().children())[:-3])
        self.head = nn.Sequential(
            nn.Upsample(scale_factor=4, mode="bilinear"),
            nn.Conv2d(256, 768, 3, padding=1),
            nn.BatchNorm2d(768),
            nn.ReLU(),
            nn.Conv2d(768, cfg["classes"], 1),
        )

    def forward(self, x):
        return F.interpolate(self.head(self.backbone(x)), size=x.shape[2:], mode="bilinear")

    def predict(self, image):
        crop, stride = self.cfg["crop"], self.cfg["stride"]
        height, width = image.shape[2:]
        corners = [(y, x) for y in range(0, height - crop + 1, stride) for x in range(0, width - crop + 1, stride)]
        windows = [image[:, :, y : y + crop, x : x + crop] for y, x in corners]
        if self.cfg["windows_together"]:
            scores = self(torch.cat(windows)).split(1)
        else:
            scores = (self(window) for window in windows)
        total = image.new_zeros(1, self.cfg["classes"], height, width)
        for (y, x), score in zip(corners, scores, strict=True):
            total[:, :, y : y + crop, x : x + crop] += score
        return total.argmax(1)


def train_one_epoch(model, batches, optimizer):
    model.train()
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images.cuda()), labels.cuda()).backward()
        optimizer.step()


@torch.no_grad()
def validate(model, scenes):
    model.eval()
    marks = [(model.predict(image.cuda()) == label.cuda()).float().mean().item() for image, label in scenes]
    return sum(marks) / len(marks), len(marks)


batches = [(torch.rand(2, 3, 512, 512), torch.randint(19, (2, 512, 512))) for _ in range(2)]
scenes = [(torch.rand(1, 3, 1024, 2048), torch.randint(19, (1, 1024, 2048))) for _ in range(2)]
model = Segmenter(cfg).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-5)
# %% faulty
train_one_epoch(model, batches, optimizer)
accuracy, checked = validate(model, scenes)
# %% fixed
cfg["windows_together"] = False
train_one_epoch(model, batches, optimizer)
accuracy, checked = validate(model, scenes)
