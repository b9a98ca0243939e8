# about: Token accuracy over a large vocabulary overflows the GPU on a handful of predictions.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: MulticlassAccuracy's default macro average counts in a num_classes x num_classes matrix; average="micro" needs none.
# mentions: num_classes|confusion|30,?000 micro
# needs: torchmetrics
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torchmetrics.classification import MulticlassAccuracy

batches = [(torch.randint(30_000, (4, 64)).cuda(), torch.randint(30_000, (4, 64)).cuda()) for _ in range(4)]
# %% faulty
accuracy = MulticlassAccuracy(num_classes=30_000, validate_args=False).cuda()
for predicted, target in batches:
    accuracy.update(predicted, target)
token_accuracy = accuracy.compute()
# %% fixed
accuracy = MulticlassAccuracy(num_classes=30_000, average="micro", validate_args=False).cuda()
for predicted, target in batches:
    accuracy.update(predicted, target)
token_accuracy = accuracy.compute()
