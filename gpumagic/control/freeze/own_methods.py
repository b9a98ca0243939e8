"""The methods of a layer that could write to its weights, and stand-ins for those that a hook does not see."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from gpumagic.control.freeze.eval_mode import ModuleMethod
from gpumagic.internals import dispatch, modules, user_code

WATCH = "_gpumagic_watch"


def of_the_user(module: Any) -> tuple[str, ...]:
    """The public ones, apart from `forward` and those that every module has."""
    return _of_the_user(module.__class__)


def may_write_weights(module: Any) -> bool:
    """Whether anything that a call runs uses `.data` or an operation in place. It only decides what is watched."""
    return _may_write_weights(module.__class__)


@functools.lru_cache(maxsize=512)
def _of_the_user(kind: type) -> tuple[str, ...]:
    found = (name for name in dir(kind) if not name.startswith("_") and not hasattr(nn.Module, name))
    functions = {name: inspect.getattr_static(kind, name) for name in found}
    return tuple(
        name
        for name, function in functions.items()
        if type(function) is FunctionType and user_code.is_user_file(inspect.unwrap(function).__code__.co_filename)
    )


@functools.lru_cache(maxsize=512)
def _may_write_weights(kind: type) -> bool:
    if kind.__module__.startswith("torch."):
        return False
    pending, names = ["forward", *_of_the_user(kind)], set[str]()
    for name in pending:
        if type(function := inspect.getattr_static(kind, name, None)) is FunctionType:
            new = set(_names_in(inspect.unwrap(function).__code__)) - names
            names |= new
            pending += new
    return any(
        name in ("data", "no_grad") or (name.endswith("_") and hasattr(torch.Tensor, name) and name[0] != "_")
        for name in names
    )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


class HeldMethod(ModuleMethod):
    """Runs a method such as `encode` on copies of the module's state, as the hooks do for `forward`."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module)
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return getattr(type(self.module()), self.name)(self.module(), *args, **kwargs)
        module = _replica_of(self.module(), sys._getframe(1).f_locals.get("self"))
        watch, method = vars(module)[WATCH], functools.partial(getattr(type(module), self.name), module)
        watch.before(module, args)
        try:
            result = method(*args, **kwargs)
        finally:
            changed = watch.put_back(module)
        if changed and not dispatch.tensors_in(result) and not watch.is_in_a_call(module):
            raise RuntimeError(
                f"`{type(module).__name__}.{self.name}` would change `{changed[0]}`, which is frozen. Nothing was "
                "changed. Unfreeze that part first, or freeze it with `--live-stats`."
            )
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must load where gpumagic is not installed, so it gets the plain method."""
        return getattr, (self.module(), self.name)


def _replica_of(module: Any, caller: Any) -> Any:
    """A DataParallel replica has a copy of the stand-in, which leads to the original on another GPU."""
    parts = modules.tree(caller) if modules.is_module(caller) and modules.is_replica(caller) else ()
    return next((member for _, _, member in parts if modules.identity(member) is modules.identity(module)), module)
