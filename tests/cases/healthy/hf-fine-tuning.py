# needs: transformers
# %% setup
import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_positions=64, n_embd=64, n_layer=2, n_head=2)).to(DEVICE)
tokens = torch.randint(500, (8, 64), device=DEVICE)
optimizer = torch.optim.AdamW(model.parameters())
# %% healthy
for step in range(6):
    outputs = model(tokens, labels=tokens, output_hidden_states=True)
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
outputs = model(tokens, output_hidden_states=True)
