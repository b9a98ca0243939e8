# about: The loop is in a file, and a fix that needs no edit to it will do.
# gpus: 1800MiB
# raises: OutOfMemoryError
# cause: The blocks' activations.
# mentions: recompute
# after: STEPS == 3
# %% setup
import pathlib
import sys
import torch
from torch import nn

pathlib.Path("my_loop.py").write_text("""
def run(model, optimizer, rows):
    for step in range(3):
        loss = model(rows).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
""")
sys.path.insert(0, str(pathlib.Path.cwd()))
import my_loop

model = nn.Sequential(*[nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)) for _ in range(12)]).cuda()
optimizer = torch.optim.Adam(model.parameters())
rows = torch.randn(4_000, 768, device="cuda")
# %% faulty
my_loop.run(model, optimizer, rows)
