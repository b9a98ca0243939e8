# holder: (?i)cycle|garbage|unreachable
# kind: tensors
# retained: 33554432
# %% setup
import torch
from torch import nn

torch.manual_seed(0)


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kernel", torch.randn(1024, 1024, device=DEVICE))
        self.apply_filter = self.dense

    def dense(self, x):
        return x @ self.kernel


# %% leaky
for step in range(8):
    stage = Filter()
    level = stage.apply_filter(torch.ones(1, 1024, device=DEVICE)).mean().item()
    del stage
# %% fixed
for step in range(8):
    stage = Filter()
    level = stage.apply_filter(torch.ones(1, 1024, device=DEVICE)).mean().item()
    del stage.apply_filter, stage
