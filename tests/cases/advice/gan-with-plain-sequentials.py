# about: A convolutional generator and critic, each a flat Sequential.
# gpus: 1100MiB
# raises: OutOfMemoryError
# cause: The generator's activations wait while the critic runs. Keeping them on the CPU, or recomputing them, makes it fit.
# mentions: fake verdict
# after: STEPS == 4 and all(each.proof == "same" for each in fix.changes)
# %% setup
import torch
from torch import nn


def stack(first, last):
    layers = [
        each
        for a, b in ((first, 64), (64, 64), (64, 64))
        for each in (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True))
    ]
    return nn.Sequential(*layers, nn.Conv2d(64, last, 1)).cuda()


maker, critic = stack(4, 3), stack(3, 1)
for_maker, for_critic = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (maker, critic))
real = torch.randn(64, 3, 64, 64, device="cuda")
# %% faulty
for step in range(2):
    critic.zero_grad()
    verdict = critic(real)
    loss_real = verdict.mean().neg()
    loss_real.backward()
    fake = maker(torch.randn(64, 4, 64, 64, device="cuda"))
    verdict = critic(fake.detach())
    loss_fake = verdict.mean()
    loss_fake.backward()
    for_critic.step()
    maker.zero_grad()
    verdict = critic(fake)
    loss_maker = verdict.mean().neg()
    loss_maker.backward()
    for_maker.step()
