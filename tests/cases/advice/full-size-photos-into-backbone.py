# about: Two camera photos go unresized through a torchvision feature pyramid, and the first step overflows.
# gpus: 2GiB
# raises: OutOfMemoryError
# cause: Activations for 3000 x 4000 pixel images do not fit, even one at a time; resize the photos first.
# mentions: activation|feature.map resiz|resolution|downs(cal|ampl)|crop|smaller.(image|input|photo)
# never: %offload
# needs: torchvision
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import resize

backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5).cuda()
optimizer = torch.optim.SGD(backbone.parameters(), lr=1e-3)
photos = [torch.zeros(3, 3000, 4000, dtype=torch.uint8) for _ in range(2)]
# %% faulty
for photo in photos:
    image = photo.cuda().float() / 255
    optimizer.zero_grad()
    pyramid = backbone(image[None])
    sum(level.square().mean() for level in pyramid.values()).backward()
    optimizer.step()
# %% fixed
for photo in photos:
    image = resize(photo, 600).cuda().float() / 255
    optimizer.zero_grad()
    pyramid = backbone(image[None])
    sum(level.square().mean() for level in pyramid.values()).backward()
    optimizer.step()
