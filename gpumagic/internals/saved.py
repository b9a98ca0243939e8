"""What an autograd node keeps for backward. `_saved_*` would run unpack hooks and recompute checkpoints."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from gpumagic.internals import tested_builds

_C: Any = torch._C
_WORD = ctypes.sizeof(ctypes.c_void_p)
_WRAPPED, _HOOKS, _UNPACK_HOOK, _PACKED = 2, 7, 2, 3
"""In words: into a pybind object, a `SavedVariable`, and twice a `PySavedVariableHooks`, as in 2.9's headers."""


def can_save(node: Any) -> bool:
    return bool(_names(node.__class__))


@functools.cache
def is_readable() -> bool:
    """PyTorch 2.9 has no accessors, so there it takes a build whose layout is known."""
    return hasattr(_C._autograd.SavedTensor, "data") or tested_builds.is_tested()


def values_of(node: Any) -> Iterator[Any]:
    """Tensors, and for those that a hook packed, what it returned and its unpack hook."""
    for name in _names(node.__class__):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # Released by backward.
            continue
        for entry in saved if isinstance(saved, tuple) else (saved,):
            if entry is not None and not is_readable():
                yield NotImplemented  # Something is saved, but what?
            elif entry is not None:
                found = (entry.data, entry.unpack_hook) if hasattr(type(entry), "data") else _read_in_place(entry)
                yield from (value for value in found if value is not None)


@functools.cache
def _names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def _read_in_place(entry: Any) -> tuple[Any, ...]:
    """PyTorch 2.9 has no accessors for these."""
    python_hooks, variable = _python_hooks_type(), _word(id(entry), _WRAPPED)
    if hooks := _word(variable, _HOOKS):
        addresses = (_word(hooks, _PACKED), _word(hooks, _UNPACK_HOOK)) if _word(hooks, 0) == python_hooks else ()
        return tuple(ctypes.cast(address, ctypes.py_object).value for address in addresses if address)
    try:
        return (_C._wrap_tensor_impl(_capsule()(_word(variable, 0), None, None)),)
    except RuntimeError:  # It is undefined.
        return ()


@functools.cache
def _python_hooks_type() -> int:
    """The virtual table of Python's hooks, from a small graph that also proves the layout."""
    packed = object()
    unpack: Any = id
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda _: packed, unpack),
    ):
        node: Any = torch.empty(0, device="cpu", requires_grad=True).sin().grad_fn
    entry = node._raw_saved_self
    hooks = _word(_word(id(entry), _WRAPPED), _HOOKS)
    if not hooks or (_word(hooks, _PACKED), _word(hooks, _UNPACK_HOOK)) != (id(packed), id(unpack)):
        raise RuntimeError("this PyTorch does not show what a graph has saved")
    return _word(hooks, 0)


@functools.cache
def _capsule() -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * _WORD).value
