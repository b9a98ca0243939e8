"""The graph that a backward pass is about to run through."""

from collections.abc import Sequence
from typing import Any, Literal

from gpumagic.internals import autograd, saved, tensors
from gpumagic.record.report import Shaped
from gpumagic.record.trace import LossGraph
from gpumagic.retention.autograd_graphs import are_short

_LINEAR = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "View", "Squeeze", "Clone", "Alias")
Reduction = Literal["mean", "sum"] | None


def read_loss_graph(losses: Sequence[Any]) -> LossGraph | None:
    """None for one that is too long to look at."""
    with tensors.undisturbed():
        losses = [each for each in losses if tensors.is_tensor(each) and tensors.has_graph(each)]
        if not losses or not are_short(losses):
            return None
        nodes = {id(node): node for node in map(autograd.node_of, losses)}
        pending, forms = list(nodes.values()), set[Shaped]()
        reductions = {_reduction(node) for node in pending}
        while pending:
            node = pending.pop()
            held = (each for each in saved.values_of(node) if tensors.is_tensor(each) and not tensors.is_weight(each))
            forms.update(filter(None, map(tensors.shaped, held)))
            for child in autograd.next_nodes(node):
                if id(child) not in nodes:
                    nodes[id(child)] = child
                    pending.append(child)
        numbers = sorted(map(autograd.node_number, nodes.values()))
    return LossGraph(numbers, reductions.pop() if len(reductions) == 1 else None, frozenset(forms))


def _reduction(node: Any, depth: int = 0) -> Reduction:
    """Whether the loss is a mean or a sum over the batch. None where it is neither, or that is not certain."""
    name, children = type(node).__name__.partition("Backward")[0], autograd.next_nodes(node)
    if name in ("Mean", "Sum") and type(node).__name__.endswith("0"):
        return "mean" if name == "Mean" else "sum"
    if (how := autograd.reduction_of(node)) in (1, 2):
        return "mean" if how == 1 else "sum"
    if name not in _LINEAR or depth > 12 or (name in ("Mul", "Div") and len(children) > 1):
        return None
    found = {_reduction(child, depth + 1) for child in children}
    result = found.pop() if len(found) == 1 else None
    return None if result == "sum" and name in ("Mul", "Div") else result  # The factor may be the batch size.
