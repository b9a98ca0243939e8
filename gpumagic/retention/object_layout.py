"""Look inside any object through the interpreter's own accessors, so that no override, property or metaclass runs."""

import functools
import gc
import inspect
import itertools
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch

from gpumagic.internals import call_stack, user_code

_ATOMS = (str, bytes, int, float, complex, bool, type(None), range, bytearray, torch.dtype, torch.device, torch.Size)
ATOMS = frozenset(map(id, _ATOMS))
_TEXT, _LONG_TEXT = frozenset(map(id, (str, bytes, bytearray))), 4096
PLAIN = frozenset(map(id, (list, tuple, dict, set, frozenset)))
_DEAD_ENDS = (types.CodeType, weakref.ReferenceType, types.GetSetDescriptorType, types.MemberDescriptorType)
# Through any of these, one variable would seem to hold the whole notebook.
PLUMBING = frozenset(
    [
        "IPython",
        "ipykernel",
        "jupyter_client",
        "zmq",
        "tornado",
        "comm",
        "asyncio",
        "importlib",
        "_frozen_importlib",
        "typing",
        "_frozen_importlib_external",
        "gpumagic",
        "_pytest",
        "pluggy",
    ]
)
_KEEPS_FOR_BACKWARD = "gpumagic.control.offload_recompute"
_CHUNK = 1 << 16
_HEAP = 1 << 9

_class_dict = vars(type)["__dict__"].__get__
_order = vars(type)["__mro__"].__get__
_flags = vars(type)["__flags__"].__get__
name_of = vars(type)["__name__"].__get__
_module_dict = vars(types.ModuleType)["__dict__"].__get__


class Form(IntEnum):
    NOTHING = auto()
    TENSOR = auto()
    STORAGE = auto()
    MODULE = auto()
    OPTIMIZER = auto()
    MAPPING = auto()
    SEQUENCE = auto()
    ARRAY = auto()
    NAMESPACE = auto()
    """A class or an imported module."""
    INSTANCE = auto()
    OPAQUE = auto()
    """Its parts have no names that a user would type: functions, iterators, caches, frames, exceptions."""


class Shape(NamedTuple):
    kind: type
    form: Form
    is_users: bool
    dict_getter: Any
    slots: Sequence[tuple[str, Any]]
    base: Any = None
    """The built-in container whose methods read it."""
    has_native_base: bool = False
    """Whether a class written in C may hold more than the attributes show."""


class ClassShapes:
    """By the id of the class, since hashing one may run its metaclass."""

    def __init__(self) -> None:
        self.known: dict[int, Shape] = {}

    def of(self, kind: type) -> Shape:
        shape = self.known.get(id(kind))
        if shape is None:
            shape = self.known[id(kind)] = _shape(kind)
        return shape


def _shape(kind: type) -> Shape:
    members = [
        (name, member) for base in _bases(kind) if _flags(base) & _HEAP for name, member in _class_dict(base).items()
    ]
    getters = (_class_dict(base).get("__dict__") for base in _bases(kind))
    getter = next(
        (getter for getter in getters if type(getter) is types.GetSetDescriptorType or _is_slot(getter)), None
    )
    slots = [(name, member) for name, member in members if _is_slot(member) and name not in ("__dict__", "__weakref__")]
    base = next((base for base in (dict, list, tuple, deque, set, frozenset) if issubclass(kind, base)), None)
    native = any(type(_class_dict(cls).get("__new__")) is types.BuiltinFunctionType for cls in _bases(kind)[:-1])
    return Shape(kind, _form(kind, base, bool(getter or slots)), is_users_class(kind), getter, slots, base, native)


def _bases(kind: type) -> tuple[type, ...]:
    return _order(kind) or (kind, object)  # A class whose making was interrupted has no order.


def _is_slot(member: object) -> bool:
    return type(member) is types.MemberDescriptorType


def _form(kind: type, base: type | None, has_attributes: bool) -> Form:
    numpy = sys.modules.get("numpy")
    opaque = (types.FunctionType, BaseException, functools.partial, types.MethodType, staticmethod, classmethod)
    forms = (
        (torch._C.TensorBase, Form.TENSOR),
        (torch.UntypedStorage, Form.STORAGE),
        (torch.nn.Module, Form.MODULE),
        (torch.optim.Optimizer, Form.OPTIMIZER),
        ((type, types.ModuleType), Form.NAMESPACE),
        (numpy.ndarray if numpy else (), Form.ARRAY),
        (_DEAD_ENDS, Form.NOTHING),
        (opaque, Form.OPAQUE),
    )
    is_plumbing = package_of(kind) in PLUMBING and not _module_of(kind).startswith(_KEEPS_FOR_BACKWARD)
    if id(kind) in ATOMS or (is_plumbing and not issubclass(kind, (torch.nn.Module, torch.Tensor))):
        return Form.NOTHING
    if form := next((form for bases, form in forms if issubclass(kind, bases)), None):
        return form
    if base:
        return Form.MAPPING if base is dict else Form.SEQUENCE
    return Form.INSTANCE if has_attributes and not is_cache(kind) else Form.OPAQUE


def is_long_text(value: Any) -> bool:
    return id(type(value)) in _TEXT and len(value) >= _LONG_TEXT


def is_cache(kind: type) -> bool:
    return kind is functools._lru_cache_wrapper


def package_of(kind: type) -> str:
    return _module_of(kind).partition(".")[0]


def _module_of(kind: type) -> str:
    try:
        name = vars(type)["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(name := _module_of(kind))
    return bool(_flags(kind) & _HEAP) and (name == "__main__" or module is None or is_users_module(module))


def is_users_module(module: object) -> bool:
    file = _module_dict(module).get("__file__") if issubclass(type(module), types.ModuleType) else None
    return type(file) is str and user_code.is_user_file(file)


def own_dictionary(value: object, shape: Shape) -> Any:
    with suppress(AttributeError):  # In a compiled class `__dict__` is a slot, and may be empty.
        if shape.dict_getter is not None and issubclass(type(own := shape.dict_getter.__get__(value)), dict):
            return own
    return None


def attributes(value: object, shape: Shape) -> list[tuple[Any, object]]:
    own = own_dictionary(value, shape)
    found: list[tuple[Any, object]] = [] if own is None else list(dict.items(own))
    for name, slot in shape.slots:
        try:
            found.append((name, slot.__get__(value)))
        except AttributeError:
            continue
    return found


def namespace_entries(value: Any) -> list[tuple[Any, object]]:
    """A library's classes and modules lead to the whole interpreter, so only the user's are opened."""
    if issubclass(type(value), type):
        bases = filter(is_users_class, _bases(value))
        entries = [entry for base in bases for entry in _class_dict(base).items()]
    else:
        entries = list(_module_dict(value).items()) if is_users_module(value) else []
    return [
        (name, member) for name, member in entries if type(name) is str and name not in ("__builtins__", "__dict__")
    ]


def parts(value: Any) -> list[object]:
    """What an object refers to, short of a function's globals."""
    if type(value) is types.FunctionType:
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), value.__kwdefaults__, value.__dict__]
    if type(value) is types.FrameType:
        file = value.f_code.co_filename
        # Of gpumagic's own frames, only those that run the user's tensors through hold what is theirs.
        is_ours = user_code.is_own_file(file) and not user_code.is_own_file(file, "control", "chunked", "dryrun")
        if is_ours or not value.f_code.co_flags & inspect.CO_OPTIMIZED:
            return []
        return [*call_stack.read_locals(value).values(), value.f_back]
    return [part for part in gc.get_referents(value) if not issubclass(type(part), type)]


def array_parts(array: Any) -> list[object]:
    """`.numpy()` keeps its tensor as the array's base. Arrays hide what they hold from the garbage collector."""
    kind: Any = sys.modules["numpy"].ndarray
    held = list(kind.flat.__get__(array)) if kind.dtype.__get__(array).kind == "O" else []
    return [*held, kind.base.__get__(array)]


def worth_visiting(items: Sequence[object]) -> Iterator[tuple[int, object]]:
    """Position and item, less long runs of numbers, text and plain containers of them, which are skipped in C."""
    for start in range(0, len(items), _CHUNK):
        chunk = items[start : start + _CHUNK]
        if len(chunk) < 64 or not _is_inert(chunk):
            yield from enumerate(chunk, start)


def _is_inert(items: Sequence[object]) -> bool:
    for _ in range(6):
        kinds = _kinds(items)
        if kinds <= ATOMS:
            return True
        if not kinds <= ATOMS | PLAIN:
            return False
        containers = items if kinds <= PLAIN else [item for item in items if id(type(item)) in PLAIN]
        if sum(map(len, containers)) > 256 * _CHUNK:  # type: ignore[arg-type]
            return False
        items = gc.get_referents(*containers)
    return False


def _kinds(items: Sequence[object]) -> set[int]:
    first = type(items[0]) if items else int
    if not any(map(operator.is_not, map(type, items), itertools.repeat(first))):  # Much quicker, and the usual case.
        return {id(first)}
    return set(map(id, map(type, items)))
