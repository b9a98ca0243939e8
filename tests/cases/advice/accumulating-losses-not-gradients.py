# about: A large batch is split into sixteen small ones to save memory, and overflows all the same.
# gpus: 1GiB
# raises: OutOfMemoryError
# cause: The small batches' losses are summed for one backward(), so `loss` keeps all their graphs; call backward() on each. Detaching the sum alone would stop the training.
# mentions: \bloss\b backward[^.]{0,100}(each|every|inside|per.(micro|mini|small|batch))|(each|every|inside)[^.]{0,100}backward
# never: earlier.run no_grad
# %% setup
import torch
import torch.nn as nn

layers = [nn.Conv2d(3, 64, 3, padding=1), nn.ReLU()]
for _ in range(3):
    layers += [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).cuda()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = [(torch.randn(8, 3, 128, 128), torch.randint(10, (8,))) for _ in range(32)]
accumulate = 16
# %% faulty
loss = 0
for step, (images, labels) in enumerate(loader, 1):
    loss = loss + criterion(model(images.cuda()), labels.cuda()) / accumulate
    if step % accumulate == 0:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = 0
# %% fixed
for step, (images, labels) in enumerate(loader, 1):
    loss = criterion(model(images.cuda()), labels.cuda()) / accumulate
    loss.backward()
    if step % accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
