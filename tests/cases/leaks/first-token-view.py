# holder: ^sentence_vectors\b
# kind: tensors
# retained: 8323072
# %% setup
import torch
from torch import nn

torch.manual_seed(0)
encoder = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 256), nn.Tanh()).to(DEVICE).eval()
# %% leaky
sentence_vectors = []
with torch.no_grad():
    for step in range(8):
        tokens = torch.randint(100, (8, 128), device=DEVICE)
        sentence_vectors.append(encoder(tokens)[:, 0])
# %% fixed
sentence_vectors = []
with torch.no_grad():
    for step in range(8):
        tokens = torch.randint(100, (8, 128), device=DEVICE)
        sentence_vectors.append(encoder(tokens)[:, 0].clone())
