# Training fits, then validation in the same cell overflows: it calls eval() but leaves autograd on.
# gpus: 2GiB
# raises: OutOfMemoryError
# eval() does not stop autograd, so validation saves activations (and `scores` keeps the last pass's); use
# torch.no_grad().
# mentions: no_grad
# after: STEPS == 8
# needs: torchvision
# %% setup
import torch
import torch.nn.functional as F
from torchvision.models import resnet18

model = resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
images, labels = torch.randn(48, 3, 224, 224), torch.randint(10, (48,))


def train_epoch():
    model.train()
    for step in range(4):
        optimizer.zero_grad()
        F.cross_entropy(model(images.cuda()), labels.cuda()).backward()
        optimizer.step()


def validate():
    model.eval()
    hits = 0
    for step in range(4):
        scores = model(images.cuda())
        hits += (scores.argmax(1) == labels.cuda()).sum().item()
    return hits


# %% faulty
for epoch in range(2):
    train_epoch()
    hits = validate()
# %% fixed
for epoch in range(2):
    train_epoch()
    with torch.no_grad():
        hits = validate()
