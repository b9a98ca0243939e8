"""All that a module's `forward` began with: its arguments, its own state, and the random generators'."""

import copy
import dis
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from gpumagic.control.offload_recompute import containers, random_state
from gpumagic.control.offload_recompute.containers import Entries
from gpumagic.internals import autograd, modules, tensors, user_code

_DEEPEST = 6
_SMALL_BYTES = 1 << 20
_ATOMS = frozenset([int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size])
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers", "training"}
_ABSENT = object()


class Kept:
    """Stands for a tensor, with the contents that it had."""

    def __init__(self, tensor: torch.Tensor, may_copy: bool, is_state: bool) -> None:
        self.tensor: Any = tensor.detach()
        self._requires_grad, self._version, self._is_state = tensor.requires_grad, tensors.version(tensor), is_state
        can_change = may_copy and tensor.layout == torch.strided and not tensor.is_nested and 0 not in tensor.stride()
        self._copy = self.tensor.clone() if can_change else None
        self._unpack: Callable[[Any], Any] | None = None
        self.is_copy = False

    def settle(self) -> None:
        """After the first run, keep the copy only where it is needed. Statistics and `.data` change without a trace."""
        spare, self._copy = self._copy, None
        if spare is not None and (self.has_changed or (self._is_state and _may_differ(spare, self.tensor))):
            self.tensor, self._version, self.is_copy = spare, tensors.version(spare), True

    def assume_changed(self) -> None:
        """Without a first run. Whatever runs next gets copies of the module's own state."""
        if self._copy is not None and self._is_state:
            self.tensor, self._version, self.is_copy = self._copy, tensors.version(self._copy), True

    def hand_to(self, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
        """Let an enclosing `%offload --saved` or checkpoint look after an input."""
        if not self._is_state and not self.is_copy and not self.has_changed:
            self.tensor, self._unpack = pack(self.tensor), unpack

    @property
    def has_changed(self) -> bool:
        return self._unpack is None and tensors.version(self.tensor) != self._version

    def fresh(self) -> torch.Tensor:
        tensor: torch.Tensor = self._unpack(self.tensor) if self._unpack else self.tensor
        if self.has_changed:  # Its contents are lost. The second run may not need them, and fails if it does.
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        tensor = tensor.detach().requires_grad_(self._requires_grad)
        return tensor.clone() if self.is_copy else tensor


def _thawed(made: dict[Kept, torch.Tensor], value: Any, *_: Any) -> Any:
    if isinstance(value, tuple):
        return containers.with_items(value, [_thawed(made, item) for item in value])
    if type(value) is Kept and value not in made:
        made[value] = value.fresh()
    return made[value] if type(value) is Kept else value


def _may_differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Comparing makes the CPU wait for the GPU, which a small tensor is not worth."""
    return one.nbytes <= _SMALL_BYTES or (type(one) is torch.Tensor and bool((one != other).any()))


class StartingPoint:
    """Arguments are copied, since holding the caller's own list would make a cycle through the graph.

    The module's state is noted where it is, and put back there for the length of the second run.
    """

    def __init__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], copies_inputs: bool = True) -> None:
        """`owner` is a module, or a function. A function's state is that of every module that its variables lead to."""
        self.is_function = not isinstance(owner, nn.Module)
        self.kept: dict[int, Kept] = {}
        self._generators: list[random_state.Accessors] = []
        self._state: dict[int, tuple[Any, Entries]] = {}
        self._variables: list[tuple[Any, str, Any]] = []
        self._flags: list[tuple[torch.Tensor, bool]] = []
        self._note(owner, 0, True)
        self._arguments = self._copied((args, kwargs), self._keep_input, {}, 0, copies_inputs)
        devices = {kept.tensor.device for kept in self.kept.values()} | {weight.device for weight, _ in self._flags}
        self._random = [(pair, pair[0]()) for pair in (*self._generators, *random_state.of_process(devices))]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in {"cpu", *(device.type for device in devices)}
            if torch.amp.is_autocast_available(kind)
        ]

    def settle(self, may_hand_on: bool) -> None:
        hooks = autograd.saved_tensor_hooks() if may_hand_on else None
        for kept in self.kept.values():
            kept.settle()
            if hooks:
                kept.hand_to(*hooks)

    def assume_changed(self) -> None:
        for kept in self.kept.values():
            kept.assume_changed()

    def uncopied(self) -> list[torch.Tensor]:
        """The tensors to which a write could not be taken back."""
        return [kept.tensor for kept in self.kept.values() if not kept.is_copy]

    @contextmanager
    def again(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Gives the arguments. Whatever the block does to them, to the module or to a generator is thrown away."""
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.enable_grad())
            thawed = functools.partial(_thawed, {})
            for container, before in self._state.values():
                undo.callback(_put, container, containers.entries(container) or [])
                _put(container, [(key, thawed(value)) for key, value in before])
            for owner, name, value in self._variables:
                undo.callback(_assign, owner, name, _value_of(owner, name))
                _assign(owner, name, thawed(value))
            for weight, flag in (pair for pair in self._flags if pair[0].requires_grad != pair[1]):
                undo.callback(weight.requires_grad_, not flag)
                weight.requires_grad_(flag)
            for (read, write), state in self._random:
                undo.callback(write, read())
                write(state)
            for settings in self._autocast:
                undo.enter_context(torch.autocast(*settings))
            yield self._copied(self._arguments, thawed, {}, 0, True)

    def _keep(self, tensor: torch.Tensor, may_copy: bool, is_state: bool) -> Any:
        if tensors.is_parameter(tensor) or nn.parameter.is_lazy(tensor):
            return tensor
        if id(tensor) not in self.kept:
            self.kept[id(tensor)] = Kept(tensor, may_copy, is_state)
        return self.kept[id(tensor)]

    def _keep_input(self, value: Any, is_direct: bool) -> Any:
        """An object such as an attention cache holds every layer's tensors, which are too many to copy each time."""
        if generator := random_state.of_object(value):
            self._generators.append(generator)
        if self.is_function and isinstance(value, nn.Module):
            self._note_modules(value)
        return self._keep(value, is_direct, False) if isinstance(value, torch.Tensor) else value

    def _copied(self, value: Any, leaf: Callable[..., Any], copies: dict[int, Any], depth: int, is_direct: bool) -> Any:
        if type(value) in _ATOMS or depth > _DEEPEST + 2 or id(value) in self._state:
            return value
        if isinstance(value, tuple):
            items = [self._copied(item, leaf, copies, depth + 1, is_direct) for item in value]
            if hasattr(value, "_fields"):
                return tuple.__new__(type(value), items)
            return containers.with_items(value, items)
        held = containers.entries(value)
        named = None if type(value) is Kept else containers.attributes(value)
        if (held is None and named is None) or random_state.of_object(value):
            return leaf(value, is_direct)
        if id(value) not in copies:
            try:
                twin = copies[id(value)] = copy.copy(value)
            except (TypeError, RuntimeError):
                return value
            for target, old in ((twin, held), (named and vars(twin), named and list(named.items()))):
                if old and twin is not value:
                    inside = (depth + 1, is_direct and target is twin)
                    containers.refill(target, [(key, self._copied(item, leaf, copies, *inside)) for key, item in old])
        return copies[id(value)]

    def _note(self, value: Any, depth: int, is_own: bool) -> Any:
        """Returns what stands for the value. What is not the module's own, such as a global, may be huge."""
        if type(value) in _ATOMS or id(value) in self._state or depth > _DEEPEST:
            return value
        if isinstance(value, torch.Tensor):
            return self._keep(value, is_own or value.nbytes <= _SMALL_BYTES, True)
        if isinstance(value, nn.Module):
            if depth == 0 or self.is_function:
                self._note_modules(value)
        elif generator := random_state.of_object(value):
            self._generators.append(generator)
        elif isinstance(value, tuple):
            items = [self._note(item, depth + 1, is_own) for item in value]
            return tuple(items) if type(value) is tuple else value
        elif isinstance(value, types.FunctionType):
            self._note_variables(value, depth)
        elif isinstance(value, types.MethodType):
            self._note((value.__func__, value.__self__), depth, False)
        elif (held := containers.entries(value)) is not None:
            self._state[id(value)] = (value, before := [])
            before += [(key, self._note(item, depth + 1, is_own)) for key, item in held]
        else:
            self._note(containers.attributes(value), depth + 1, False)
        return value

    def _note_modules(self, root: nn.Module) -> None:
        members = [module for module in root.modules() if id(vars(module)) not in self._state]
        self._state |= {id(vars(module)): (vars(module), []) for module in members}
        for module in members:
            own, before = self._state[id(vars(module))]
            before += [(key, item if key in _BOOKKEEPING else self._note(item, 1, True)) for key, item in own.items()]
            self._flags += [(weight, weight.requires_grad) for _, weight in modules.table(module, "_parameters")]
            forward = modules.forward_of(type(module))
            hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            has_run_hooks = module is root and not self.is_function
            self._note((getattr(forward, "__wrapped__", forward), *(() if has_run_hooks else hooks)), 1, False)

    def _note_variables(self, function: types.FunctionType, depth: int) -> None:
        """The globals that the user's function names, and those of enclosing functions."""
        if user_code.is_user_file(function.__code__.co_filename):
            places: list[tuple[Any, str]] = [(function.__globals__, name) for name in _globals_of(function.__code__)]
            for owner, name in [*places, *((cell, "") for cell in function.__closure__ or ())]:
                if not any(owner is known and name == its for known, its, _ in self._variables):
                    position, value = len(self._variables), _value_of(owner, name)
                    self._variables.append((owner, name, value))
                    self._variables[position] = (owner, name, self._note(value, depth + 1, False))


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    own = (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL"))
    return frozenset(own).union(
        *(_globals_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    )


def _value_of(owner: Any, name: str) -> Any:
    with suppress(KeyError, ValueError):
        return owner[name] if name else owner.cell_contents
    return _ABSENT


def _assign(owner: Any, name: str, value: Any) -> None:
    if value is not _ABSENT:
        if name:
            owner.__setitem__(name, value)
        else:
            owner.cell_contents = value


def _put(container: Any, wanted: Entries) -> None:
    if (now := containers.entries(container)) is not None and not containers.is_same(now, wanted):
        containers.refill(container, wanted)
