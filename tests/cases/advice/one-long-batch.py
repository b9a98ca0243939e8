# Training runs for eleven steps, then one untruncated document pads its batch to twenty times the usual length.
# gpus: 2GiB
# raises: OutOfMemoryError
# Nothing leaks: this step's batch is far longer (16 x 2000) than the earlier ones (about 16 x 90). Truncate, or batch
# by token count.
# mentions: 2000|2,000
# needs: transformers
# %% setup
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import RobertaConfig, RobertaForSequenceClassification

torch.manual_seed(0)
config = RobertaConfig(
    vocab_size=5000,
    hidden_size=256,
    num_hidden_layers=6,
    num_attention_heads=4,
    intermediate_size=1024,
    max_position_embeddings=2100,
)
model = RobertaForSequenceClassification(config).cuda().train()
optimizer = torch.optim.AdamW(model.parameters())
documents = [torch.randint(3, 5000, (int(n),)) for n in torch.randint(40, 96, (256,))]
documents[180] = torch.randint(3, 5000, (2000,))
# %% faulty
loader = DataLoader(
    documents, batch_size=16, collate_fn=lambda rows: pad_sequence(rows, batch_first=True, padding_value=1)
)
for ids in loader:
    ids = ids.cuda()
    loss = model(input_ids=ids, labels=torch.zeros(len(ids), dtype=torch.long).cuda()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
# %% fixed
loader = DataLoader(
    documents,
    batch_size=16,
    collate_fn=lambda rows: pad_sequence([r[:128] for r in rows], batch_first=True, padding_value=1),
)
for ids in loader:
    ids = ids.cuda()
    loss = model(input_ids=ids, labels=torch.zeros(len(ids), dtype=torch.long).cuda()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
