# about: A pixel-wise AUROC is updated with every batch of a validation set.
# gpus: 740MiB
# raises: OutOfMemoryError
# cause: The metric keeps every prediction and target on the GPU.
# mentions: compute_on_cpu thresholds reset
# after: metric.update_count == 24
# needs: torchmetrics
# %% setup
import torch
import torchmetrics

model = torch.nn.Conv2d(1, 1, 1).cuda()
metric = torchmetrics.AUROC(task="binary", validate_args=False).cuda()
# %% faulty
with torch.no_grad():
    for step in range(24):
        images, masks = torch.rand(8, 1, 512, 512, device="cuda"), torch.ones(8, 1, 512, 512, device="cuda").long()
        metric.update(model(images), masks)
