# holder: (?i)cycle|garbage
# kind: tensors
# retained: 33554432
# %% setup
import torch


class Node:
    def __init__(self, parent=None):
        self.parent, self.children, self.value = parent, [], torch.ones(2**19, device=DEVICE)
        if parent:
            parent.children.append(self)


# %% leaky
for step in range(8):
    total = Node(Node()).value.sum().item()
# %% fixed
for step in range(8):
    total = Node().value.sum().item()
