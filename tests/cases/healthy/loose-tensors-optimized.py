# %% setup
import torch

# %% healthy
optimizer = torch.optim.Adam([torch.ones(2**18, device=DEVICE, requires_grad=True)])
for step in range(8):
    optimizer.zero_grad()
    optimizer.param_groups[0]["params"][0].square().sum().backward()
    optimizer.step()
