"""The autograd engine's state, and the frames that mark the phases of training."""

import functools
import inspect
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint

from gpumagic.record.trace import TorchAction

_C: Any = torch._C


def is_in_backward() -> bool:
    """A profiler must not be restarted here: the engine restores the thread's old one after each node."""
    return bool(_C._current_graph_task_id() != -1)


def next_node_number() -> int:
    """Nodes are numbered in order of creation, per thread."""
    return int(_C._autograd._get_sequence_nr())


def saved_tensor_hooks() -> Any:
    """The pack and unpack hooks that are in force, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_of(tensor: Any) -> Any:
    """The tensor's `grad_fn`. See `tensors.has_graph` for why this is dangerous in bulk."""
    try:
        return _C.TensorBase.grad_fn.__get__(tensor)
    except RuntimeError:  # A view whose base was changed in place holds the base's graph.
        base = _C.TensorBase._base.__get__(tensor)
        return None if base is None else node_of(base)


def next_nodes(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def leaf_of(node: Any) -> Any:
    """The tensor whose gradient this node accumulates, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def is_custom(node: Any) -> bool:
    """A node of the user's or a library's `autograd.Function`: it is the `ctx`, and may have attributes."""
    return issubclass(type(node), torch.autograd.function.BackwardCFunction)


def is_opaque(node: Any) -> bool:
    """TorchScript's nodes, those of C++ extensions, and the one around an in-place change of a view."""
    return type(node).__name__ in ("CppFunction", "CopySlices")


def module_call_code() -> CodeType:
    return torch.nn.Module._wrapped_call_impl.__code__


def backward_code() -> CodeType:
    """Both `backward()` and `autograd.grad()` pass through it."""
    return torch.autograd.graph._engine_run_backward.__code__


@functools.cache
def action_codes() -> dict[int, TorchAction]:
    """By the id of a function's code: what a line that calls it does."""
    functions: dict[Any, TorchAction] = {
        torch.nn.Module.register_parameter: "builds",
        torch.nn.Module._apply: "moves",
        torch.serialization._is_zipfile: "loads",
        torch.Tensor.__deepcopy__: "copies",
        torch.nn.Parameter.__deepcopy__: "copies",
        torch.nn.Module.load_state_dict: "restores",
        torch.autograd.graph.saved_tensors_hooks.__enter__: "packs",
        torch.optim.Optimizer.zero_grad: "clears",
        torch.utils.checkpoint.CheckpointFunction.forward: "checkpoints",
    }
    return {id(inspect.unwrap(function).__code__): action for function, action in functions.items()}


@functools.cache
def optimizer_step_code() -> CodeType:
    """PyTorch wraps every optimizer's `step` in a function with this code."""
    wrap = torch.optim.Optimizer.profile_hook_step.__code__
    return next(constant for constant in wrap.co_consts if isinstance(constant, CodeType))
