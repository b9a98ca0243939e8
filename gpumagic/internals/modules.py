"""A module's parts, read from its tables so that no override runs, and their paths as the user would type them."""

import keyword
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import nn

TABLES = ("_parameters", "_buffers", "_modules")
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_TRACED = "_actual_script_module"


def is_module(value: object) -> TypeGuard[nn.Module]:
    return issubclass(type(value), nn.Module)


def state(module: nn.Module) -> dict[str, Any]:
    return dict.copy(object.__getattribute__(module, "__dict__"))


def table(module: nn.Module, name: str) -> list[tuple[str, Any]]:
    entries = _entries(module, name)
    # TorchScript modules keep theirs in C++, behind wrappers of PyTorch's own.
    if issubclass(type(entries), dict) or type(entries).__module__.startswith("torch."):
        return [(key, value) for key, value in entries.items() if value is not None]
    return []


def _entries(module: nn.Module, name: str) -> Any:
    """A traced module is a front for a scripted one."""
    own = object.__getattribute__(module, "__dict__")
    return _entries(own[_TRACED], name) if name not in own and _TRACED in own else own.get(name)


def children(module: nn.Module) -> Any:
    """The live table, for walks that must be quick."""
    own = module.__dict__.get("_modules")
    return own if type(own) is dict else dict(table(module, "_modules"))


def parameters(module: nn.Module) -> Any:
    own = module.__dict__.get("_parameters")
    return own if type(own) is dict else dict(table(module, "_parameters"))


def buffers(module: nn.Module) -> Any:
    own = module.__dict__.get("_buffers")
    return own if isinstance(own, dict) else dict(table(module, "_buffers"))


def forward_of(kind: type) -> Any:
    """A scripted class raises when asked for it."""
    return next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))


def has_fixed_mode(module: nn.Module) -> bool:
    """Tracing and exporting record the mode of the moment. An exported layer is a bare holder of tensors."""
    return _TRACED in module.__dict__ or type(module) is nn.Module


def step(parent: nn.Module, name: str, position: int) -> str:
    """How to get from `parent` to its member `name`. A sliced Sequential keeps its old names, hence the position."""
    kind = type(parent)
    if issubclass(kind, (nn.Sequential, nn.ModuleList, nn.ParameterList)) and name.isdigit():
        return f"[{position}]"
    if name.isidentifier() and not keyword.iskeyword(name):
        return f".{name}"
    return f"[{name!r}]" if issubclass(kind, (nn.ModuleDict, nn.ParameterDict)) else f"._modules[{name!r}]"


def members(module: nn.Module, name: str) -> list[tuple[str, Any]]:
    """One table's entries, each with its step."""
    return [(step(module, key, position), value) for position, (key, value) in enumerate(table(module, name))]


def tree(root: nn.Module) -> Iterator[tuple[nn.Module | None, str, nn.Module]]:
    """Parent, step and module for `root` and everything under it: each once, parents first, in definition order."""
    seen = set()
    pending: list[tuple[nn.Module | None, str, nn.Module]] = [(None, "", root)]
    while pending:
        parent, own_step, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield parent, own_step, module
            pending += [(module, key, child) for key, child in reversed(members(module, "_modules"))]


def trainable_ids(root: nn.Module) -> frozenset[int]:
    return frozenset(id(weight) for _, _, module in tree(root) for weight in weights(module) if weight.requires_grad)


def naming_rank(module: nn.Module) -> int:
    """Sorts the best name first: the largest tree, but a model before its compiled wrapper."""
    count = sum(1 for _ in tree(module))
    is_compiled = "_orig_mod" in dict(table(module, "_modules"))
    return 2 - count if is_compiled else -count


def identity(module: nn.Module) -> Any:
    """An object that a module shares with its DataParallel replicas, which have no other link to it."""
    return object.__getattribute__(module, "__dict__").get("_forward_hooks", module)


def is_replica(module: nn.Module) -> bool:
    return bool(object.__getattribute__(module, "__dict__").get("_is_replica"))


def weights(module: nn.Module) -> list[Any]:
    """Its own parameters. A replica keeps them in another table."""
    return [value for _, value in table(module, "_former_parameters" if is_replica(module) else "_parameters")]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    groups = object.__getattribute__(optimizer, "__dict__").get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def remove_forward_hooks(module: nn.Module, numbers: Iterable[int]) -> None:
    """By number, since a handle does not follow its module into a copy."""
    for number in numbers:
        for name in _FORWARD_HOOKS:
            vars(module)[name].pop(number, None)


def announce_calls(module: nn.Module, before: Callable[[Any, Any], None]) -> Callable[[], None]:
    """Call `before` with the arguments of each call of one module. Returns the undo.

    It goes where `Module.compile` puts its function. Unlike a hook it stays out of copies and pickles, and leaves fast
    paths alone.
    """
    own, reference, thread = vars(module), weakref.ref(module), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        called: Any = reference()
        if not torch.compiler.is_compiling():
            if threading.get_ident() != thread:  # A DataParallel replica has copied this from the original.
                called = sys._getframe(1).f_locals["self"]
            before(args, kwargs)
        return called._call_impl(*args, **kwargs)

    def undo() -> None:
        if (alive := reference()) is not None and vars(alive).get("_compiled_call_impl") is call:
            del vars(alive)["_compiled_call_impl"]

    if own.get("_compiled_call_impl") is None:
        own["_compiled_call_impl"] = call
    del own
    return undo


def global_hooks() -> dict[str, object]:
    """Hooks on all modules, by the path that reaches them."""
    tables = vars(torch.nn.modules.module).items()
    return {f"torch.nn.modules.module.{name}": hooks for name, hooks in tables if name.endswith("_hooks") and hooks}
