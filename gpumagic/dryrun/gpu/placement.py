"""Every way to put a tensor or a module on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpumagic.dryrun.gpu.parameters import become
from gpumagic.dryrun.gpu.tensor import Simulated, native_device
from gpumagic.dryrun.world import world
from gpumagic.internals import dispatch, modules
from gpumagic.internals.patches import replace

_FACTORIES = (
    "empty zeros ones full rand randn randint randperm arange linspace logspace eye empty_strided scalar_tensor"
)
_LEGACY = {
    "Float": torch.float,
    "Double": torch.double,
    "Half": torch.half,
    "BFloat16": torch.bfloat16,
    "Long": torch.long,
}
_LEGACY |= {"Int": torch.int, "Short": torch.short, "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool}
_DESTINED = "_gpumagic_destined"
_to, _type, _Generator, _Device = torch.Tensor.to, torch.Tensor.type, torch.Generator, torch.device


def install() -> None:
    if not torch.version.cuda:
        vars(torch)["device"] = _DeviceType("device", (), {"__module__": "torch"})
    dispatch.treat_as_plain(Simulated)
    replace(torch.Tensor, to=_move, cuda=_cuda, type=_legacy_type, pin_memory=lambda self, *_: self)
    replace(nn.Module, _apply=_apply)
    replace(vars(nn.parameter)["UninitializedTensorMixin"], materialize=_materialize)
    names = _FACTORIES.split()
    names += [f"{name}_like" for name in names if hasattr(torch, f"{name}_like")]
    replace(torch, **{name: _with_numbered_gpus(getattr(torch, name)) for name in names})
    replace(torch, **{name: _from_data(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")})
    replace(torch, Generator=_CpuGenerator, set_default_tensor_type=_set_default_type)
    replace(
        torch.cuda,
        **{f"{name}Tensor": _LegacyType(f"{name}Tensor", (), {"dtype": dtype}) for name, dtype in _LEGACY.items()},
    )


def _native(device: Any) -> torch.device:
    return native_device(world.index_of(device))


def _move(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], str | int | torch.device) and not isinstance(args[0], bool):
        args = (_native(args[0]), *args[1:])
    if kwargs.get("device") is not None:
        kwargs["device"] = _native(kwargs["device"])
    if dispatch.is_mode_active():
        return _to(tensor, *args, **kwargs)
    return Simulated.run_in_mode(_to, tensor, *args, **kwargs)


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return tensor.to("cuda" if device is None else device, **kwargs)


def _with_numbered_gpus(factory: Callable[..., Any]) -> Callable[..., Any]:
    """`device=1` means the machine's accelerator, and the CPU build has none."""

    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        if type(kwargs.get("device")) is int:
            kwargs["device"] = f"cuda:{kwargs['device']}"
        elif str(kwargs.get("device")).startswith("mps"):
            kwargs["device"] = "cuda:0"
        return factory(*args, **kwargs)

    return make


def _from_data(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(data: Any, *args: Any, device: Any = None, requires_grad: bool = False, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if device is None:
            device = dispatch.default_device()
        is_tensor = isinstance(data, torch.Tensor)
        made = factory(data, *args, **kwargs, device=_native(data.device) if is_tensor else "cpu")
        if device is not None:
            made = made.to(device)
        return made.requires_grad_() if requires_grad else made

    return make


class _DeviceType(type):
    """`torch.device` on a build without CUDA, where `torch.device(0)` would not mean a GPU."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _Device("cuda", *args) if args and type(args[0]) is int else _Device(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Device)


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = "cuda") -> Any:
        is_shape = all(isinstance(argument, int) for argument in args) or isinstance(args[0], torch.Size)
        if is_shape:
            return torch.empty(*args or (0,), dtype=cls.dtype, device=device)
        return torch.tensor(args[0], dtype=cls.dtype, device=device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _legacy_type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None and isinstance(tensor, Simulated):
        name = next((name for name, legacy in _LEGACY.items() if legacy == tensor.dtype), str(tensor.dtype))
        return f"torch.cuda.{name}Tensor" if tensor.is_cuda else f"torch.{name}Tensor"
    kind = functools.reduce(getattr, dtype.split(".")[1:], torch) if isinstance(dtype, str) else dtype
    if kind is None or isinstance(kind, torch.dtype):
        return _type(tensor, dtype, *args, **kwargs) if kind is None else tensor.to(kind)
    on_gpu = isinstance(kind, _LegacyType)
    return tensor.to((tensor.device if tensor.is_cuda else "cuda") if on_gpu else "cpu", kind.dtype)


def _set_default_type(kind: Any) -> None:
    if isinstance(kind, str):
        kind = functools.reduce(getattr, kind.split(".")[1:], torch)
    torch.set_default_dtype(kind.dtype)
    torch.set_default_device("cuda" if isinstance(kind, _LegacyType) else None)


class _CpuGenerator(_Generator):  # type: ignore[valid-type,misc]
    def __new__(cls, device: Any = "cpu") -> Any:
        return _Generator()


def _apply(module: nn.Module, convert: Callable[[Any], Any], recurse: bool = True) -> nn.Module:
    if recurse:
        for child in module.children():
            child._apply(convert)
    for _, weight in modules.table(module, "_parameters"):
        if nn.parameter.is_lazy(weight):
            _move_lazily(weight, convert)
            continue
        with torch.no_grad():
            moved = convert(weight)
            gradient = None if weight.grad is None else convert(weight.grad)
        if moved is not weight:
            become(weight, moved)
            weight.grad = gradient
    for name, buffer in modules.table(module, "_buffers"):
        modules.buffers(module)[name] = (
            _move_lazily(buffer, convert) if nn.parameter.is_lazy(buffer) else convert(buffer)
        )
    return module


def _move_lazily(tensor: Any, convert: Callable[[Any], Any]) -> Any:
    """It has no shape yet, so only note where it will be."""
    vars(tensor)[_DESTINED] = convert(vars(tensor).get(_DESTINED, torch.empty(0, dtype=tensor.dtype)))
    return tensor


def _materialize(tensor: Any, shape: Any, device: Any = None, dtype: Any = None) -> None:
    like, is_weight = vars(tensor).pop(_DESTINED, tensor), isinstance(tensor, nn.Parameter)
    made = torch.empty(shape, device=device or like.device, dtype=dtype or like.dtype)
    tensor.__class__ = nn.Parameter
    become(tensor, made)
    vars(tensor)["_is_param"] = is_weight
