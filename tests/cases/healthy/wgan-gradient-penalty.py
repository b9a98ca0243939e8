# %% setup
import torch
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 32)).to(DEVICE)
critic = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 1)).to(DEVICE)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-4)
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-4)
# %% healthy
for step in range(8):
    real = torch.randn(512, 32, device=DEVICE)
    fake = generator(torch.randn(512, 16, device=DEVICE)).detach()
    mixed = torch.lerp(real, fake, torch.rand(512, 1, device=DEVICE)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    loss = critic(fake).mean() - critic(real).mean() + 10 * penalty
    critic_optimizer.zero_grad()
    loss.backward()
    critic_optimizer.step()
