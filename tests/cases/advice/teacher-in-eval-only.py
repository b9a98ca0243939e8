# Distillation: the large teacher is in eval mode and out of the optimizer, but runs with autograd on.
# gpus: 2GiB
# raises: OutOfMemoryError
# `teacher(x)` saves activations for every layer though only the student trains; run it under torch.no_grad().
# mentions: teacher no_grad|inference_mode|requires_grad
# first: all(p.grad is None for p in teacher.parameters()) and student[0].weight.grad is not None
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda"


def mlp(width, depth):
    layers = [nn.Linear(128, width, device=device), nn.GELU()]
    for _ in range(depth):
        layers += [nn.Linear(width, width, device=device), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(width, 100, device=device))


teacher, student = mlp(1024, 18).eval(), mlp(256, 2)
optimizer = torch.optim.Adam(student.parameters(), lr=1e-3)


# %% faulty
def kd_loss(x, T=4.0):
    soft_targets = F.softmax(teacher(x) / T, dim=-1)
    return (
        F.kl_div(
            F.log_softmax(student(x) / T, dim=-1),
            soft_targets,
            reduction="batchmean",
        )
        * T
        * T
    )


for it in range(4):
    optimizer.zero_grad()
    kd_loss(torch.randn(16384, 128, device=device)).backward()
    optimizer.step()


# %% fixed
def kd_loss(x, T=4.0):
    with torch.no_grad():
        soft_targets = F.softmax(teacher(x) / T, dim=-1)
    return (
        F.kl_div(
            F.log_softmax(student(x) / T, dim=-1),
            soft_targets,
            reduction="batchmean",
        )
        * T
        * T
    )


for it in range(4):
    optimizer.zero_grad()
    kd_loss(torch.randn(16384, 128, device=device)).backward()
    optimizer.step()
