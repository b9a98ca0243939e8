"""What a library's file may look at: the calls that are running, and the user's variables."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import FrameType, ModuleType
from typing import Any

import torch

from gpumagic.fixes.arguments import Maker
from gpumagic.internals import call_stack, modules, user_code

_MOST_ATTRIBUTES = 200


def is_a(value: object, package: str, *classes: str) -> bool:
    """Without importing the library. `package` is the start of the name of the class's module."""
    return any(kind.__name__ in classes and kind.__module__.startswith(package) for kind in type(value).__mro__)


def parameters_of(function: Any) -> tuple[str, ...]:
    """As the installed version names them."""
    return tuple(inspect.signature(function).parameters)


def half_precision(model: torch.nn.Module) -> str:
    """bfloat16, unless the model's GPU is too old for it."""
    device = next((weight.device for weight in model.parameters() if weight.is_cuda), None)
    return "float16" if device is not None and torch.cuda.get_device_capability(device) < (8, 0) else "bfloat16"


class Running:
    """It holds frames, so it must not outlive the reading. `frames` are outermost first."""

    def __init__(self, frames: Sequence[FrameType], variables: Mapping[str, object]) -> None:
        self._frames = [
            (frame, call_stack.read_locals(frame)) for frame in frames if frame.f_code.co_flags & inspect.CO_OPTIMIZED
        ]
        own = (names for frame, names in self._frames[::-1] if user_code.is_user_file(frame.f_code.co_filename))
        scopes = [variables, *own]
        self._variables = [
            pair for scope in scopes for pair in list(scope.items()) if type(pair[0]) is str and pair[0][:1] != "_"
        ]

    def calls(self, package: str) -> list[tuple[str, dict[str, Any]]]:
        """The name and the variables of each of a library's running functions."""
        frames = (pair for pair in self._frames if str(pair[0].f_globals.get("__name__")).startswith(package))
        return [(frame.f_code.co_name, names) for frame, names in frames]

    def objects(self, package: str, *classes: str) -> list[Any]:
        """Those whose methods are running, or that a library is working on, outermost first."""
        found = (names.get(key) for _, names in self._frames for key in ("self", "model"))
        return list({id(value): value for value in found if is_a(value, package, *classes)}.values())

    def variables(self, package: str, *classes: str) -> list[Any]:
        """Those that the user's variables lead to, whether or not they are at work."""
        return [value for _, value in self._named.values() if is_a(value, package, *classes)]

    def name_of(self, value: object) -> str:
        return self._named.get(id(value), ("",))[0]

    def names_of(self, *values: object) -> tuple[str, ...]:
        return tuple(name for value in values for name, held in self._variables if held is value and name != "self")

    def maker(self, value: object, *owners: object, method: str = "") -> Maker:
        """Of an object that its class made, perhaps inside the call that made one of `owners`."""
        kind = type(value)
        return Maker((kind.__name__, *self.names_of(kind)), self.names_of(value, *owners), parameters_of(kind), method)

    @cached_property
    def _named(self) -> dict[int, tuple[str, Any]]:
        """Variables, then the parts of models, then attributes such as `pipe.vae` and their parts."""
        found: dict[int, tuple[str, Any]] = {}
        direct = [pair for pair in self._variables if pair[0] != "self"]
        for level in (direct, [pair for name, value in direct for pair in _attributes(name, value)]):
            for name, value in level:
                found.setdefault(id(value), (name, value))
            for _, value in level:
                if modules.is_module(value):
                    for parent, step, part in modules.tree(value):
                        found.setdefault(id(part), (found[id(part if parent is None else parent)][0] + step, part))
        return found


def _attributes(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if type(value) in (dict, list, tuple):
        items = dict.items(value) if type(value) is dict else enumerate(value)  # type: ignore[arg-type]
        if len(value) <= _MOST_ATTRIBUTES:  # type: ignore[arg-type]
            yield from ((f"{name}[{key!r}]", item) for key, item in list(items) if type(key) in (str, int))
    elif type(value).__dictoffset__ and not modules.is_module(value) and not issubclass(type(value), ModuleType):
        own = object.__getattribute__(value, "__dict__") if not issubclass(type(value), type) else {}
        yield from ((f"{name}.{key}", module) for key, module in list(own.items()) if modules.is_module(module))
