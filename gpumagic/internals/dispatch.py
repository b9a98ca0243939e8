"""The dispatcher, for watching operators, and for a tensor subclass that pretends to be on a GPU."""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _device, _foreach_utils, _python_dispatch, _pytree

_C: Any = torch._C
_KEYS = _C.DispatchKey
_SEQUENCES, _PLAIN = (list, tuple), frozenset([int, float, bool, type(None), torch.dtype, torch.device, torch.Size])

Mode: Any = _python_dispatch.TorchDispatchMode
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
ASK_DEVICE: Any = torch.ops.prim.device.default
below_autograd: Any = _C._AutoDispatchBelowAutograd
no_torch_function: Any = _C.DisableTorchFunction
leaves_of: Callable[[Any], list[Any]] = _pytree.tree_leaves
no_subclass_function: Any = _C.DisableTorchFunctionSubclass
no_dispatch: Any = _C._DisableTorchDispatch
flatten: Any = torch._utils._flatten_dense_tensors
unflatten: Any = torch._utils._unflatten_dense_tensors


def no_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEYS.AutocastCUDA))


def enable_autocast_kernels() -> None:
    """A meta tensor does not carry the key, so the thread must."""
    _C._dispatch_tls_set_dispatch_key_included(_KEYS.AutocastCUDA, True)


def is_mode_active() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def active_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def make_subclass(kind: type, tensor: torch.Tensor) -> Any:
    """With `dispatch_device`, C++ asks Python which device the tensor is on."""
    return _C.TensorBase._make_subclass(kind, tensor, False, dispatch_device=True)


make_plain_subclass: Any = _C.TensorBase._make_subclass


def replace_subclass_maker(make: Callable[..., Any]) -> None:
    torch.Tensor._make_subclass = staticmethod(make)  # type: ignore[method-assign]


def as_class(kind: Any, tensor: torch.Tensor, requires_grad: bool) -> Any:
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def has_plain_storage(kind: Any) -> bool:
    """False for a class that only wraps other tensors."""
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def answer_raw_streams() -> None:
    """Extensions ask C++ for the stream, and the CPU build has no such function."""
    _C._cuda_getCurrentRawStream = lambda device: 0


def is_only_an_argument(tensor: Any) -> bool:
    """Inside a mode: whether nothing but the running call refers to the tensor, or to its storage."""
    return bool(tensor._use_count() <= 4 and _C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)


def swap_contents(one: torch.Tensor, other: torch.Tensor) -> None:
    _C._swap_tensor_impl(one, other)


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [
        (index, argument.name) for index, argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def by_name(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call. Those that were left at their defaults may be missing."""
    return dict(zip(argument_names(operator), args, strict=False)) | dict(kwargs)


@functools.cache
def value_arguments(operator: Any) -> list[str]:
    """Those that may be numbers to compute with, as opposed to sizes and dimensions."""
    kinds = ("number", "float", "Tensor")
    return [
        argument.name for argument in operator._schema.arguments if any(kind in str(argument.type) for kind in kinds)
    ]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """For an operator's arguments and results, which nest only in plain containers."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, _SEQUENCES) and type(value) is not torch.Size:
        return type(value)([item if type(item) in _PLAIN else map_tensors(function, item) for item in value])
    return {key: map_tensors(function, item) for key, item in value.items()} if isinstance(value, dict) else value


def tensors_in(value: Any) -> list[Any]:
    """It runs several times for each simulated operator, so it copies nothing, as `map_tensors` would."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, _SEQUENCES):
        return []
    found: list[Any] = []
    for item in value:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif type(item) not in _PLAIN:
            found += tensors_in(item)
    return found


def has_results(operator: Any) -> bool:
    return bool(operator._schema.returns)


def is_composite(operator: Any) -> bool:
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return bool(has("CompositeImplicitAutograd") and not has("CPU"))


def decomposed_only_on_meta() -> list[Any]:
    """Operators with kernels of their own for real devices, and a formula in other operators for the rest."""
    listed = (
        set(_C._dispatch_get_registrations_for_dispatch_key(key))
        for key in ("CompositeImplicitAutograd", "CPU", "Meta")
    )
    composite, real, meta = listed
    names = (
        full_name.removeprefix("aten::").partition(".")
        for full_name in sorted((composite & real) - meta)
        if full_name[:6] == "aten::"
    )
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names]


def keep_whole(library: Any, operator: Any) -> None:
    """With a meta kernel of its own it reaches a mode in one piece. `Library.impl` refuses to give it one."""
    library.m.impl(operator.name().removeprefix("aten::"), "Meta", functools.partial(decompose, operator), False)


def decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def autocast_operators(policy: str) -> list[Any]:
    """Python has no list of them, but the header that PyTorch ships does."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    listed = re.findall(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)[0]
    names = re.findall(r"\s_\((\w+)(?:, (\w+))?\)", listed)
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, overload in names]


def treat_as_plain(kind: type) -> None:
    """Optimizers take their multi-tensor path only for listed classes. Literals start on the CPU."""
    optimizers = sys.modules["torch.optim.optimizer"]

    _foreach_utils._foreach_supported_types.append(kind)  # type: ignore[arg-type]
    vars(optimizers)["_foreach_supported_types"].append(kind)
    _C._set_only_lift_cpu_tensors(True)
    _device._device_constructors()  # Cached now, so that it lists the factories before they are wrapped.


def load_without_workers() -> None:
    """At the iterator's class, which fastai uses without a `DataLoader`."""
    module: Any = sys.modules["torch.utils.data.dataloader"]

    def in_this_process(_: type, loader: Any) -> Any:
        vars(loader).update(num_workers=0, timeout=0)
        return module._SingleProcessDataLoaderIter(loader)

    module._MultiProcessingDataLoaderIter.__new__ = staticmethod(in_this_process)


def wrap_fetching(batches: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap the function that turns indices into a batch, in the iterator of a loader without workers."""
    fetcher = batches._dataset_fetcher
    batches._dataset_fetcher = SimpleNamespace(fetch=wrap(fetcher.fetch))


def default_device() -> torch.device | None:
    """The device of an enclosing `with torch.device(...)`, or of `set_default_device`."""
    modes = (_C._get_function_stack_at(index) for index in reversed(range(_C._len_torch_function_stack())))
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def no_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def defaults() -> tuple[str, str]:
    """The dtype and the device of a new tensor. Making one to see could start CUDA."""
    device = default_device() or _C._get_default_device()
    return str(torch.get_default_dtype()).removeprefix("torch."), str(device)
