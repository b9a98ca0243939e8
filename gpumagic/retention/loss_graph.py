"""The graph that a backward pass is about to run through."""

from collections.abc import Sequence
from typing import Any

from gpumagic.internals import autograd, saved, tensors
from gpumagic.record.trace import LossGraph, Sighting
from gpumagic.retention.autograd_graphs import are_short


def read_loss_graph(losses: Sequence[Any]) -> LossGraph | None:
    """None for one that is too long to look at."""
    with tensors.undisturbed():
        losses = [loss for loss in losses if tensors.is_tensor(loss) and tensors.has_graph(loss)]
        if not losses or not are_short(losses):
            return None
        nodes = {id(node): node for node in map(autograd.node_of, losses)}
        pending, forms = list(nodes.values()), list[Sighting]()
        while pending:
            node = pending.pop()
            held = (
                value for value in saved.values_of(node) if tensors.is_tensor(value) and not tensors.is_weight(value)
            )
            forms += filter(None, map(tensors.sighting, held))
            for child in autograd.next_nodes(node):
                if id(child) not in nodes:
                    nodes[id(child)] = child
                    pending.append(child)
        numbers = sorted(map(autograd.node_number, nodes.values()))
    return LossGraph(numbers, forms)
