"""Read a tensor's memory without running a subclass's code, a dispatch mode or a hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpumagic.internals import clock
from gpumagic.record.census import Location
from gpumagic.record.report import Shaped
from gpumagic.record.trace import Sighting

_C: Any = torch._C
_Base: Any = _C.TensorBase
_storage, _layout, _is_leaf = _Base.untyped_storage, _Base.layout.__get__, _Base.is_leaf.__get__
_grad, _retains_grad = _Base.grad.__get__, _Base.retains_grad.__get__
_name_of = vars(type)["__name__"].__get__
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
SIMULATED = "_gpumagic_simulated"
"""In a simulation, this attribute of a meta storage says where it would be."""
_device_names: dict[torch.device, str] = {}


@contextmanager
def undisturbed() -> Iterator[None]:
    """Every other function here expects to run inside this."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), torch.no_grad():
        yield


def is_tensor(value: object) -> bool:
    """`isinstance` would run a `__class__` property."""
    return issubclass(type(value), _Base)


def is_parameter(tensor: Any) -> bool:
    """Parameters of a tensor subclass keep their class, and carry a flag instead."""
    kind = type(tensor)
    return issubclass(kind, torch.nn.Parameter) or (kind is not torch.Tensor and "_is_param" in attributes(tensor))


def is_weight(tensor: Any) -> bool:
    """A parameter, or a view of one."""
    return is_parameter(tensor if tensor._base is None else tensor._base)


def version(tensor: Any) -> int:
    """It goes up at each change in place. Tensors from inference mode have none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def attributes(tensor: Any) -> Any:
    return object.__getattribute__(tensor, "__dict__")


def storages(tensor: Any) -> list[torch.UntypedStorage]:
    try:
        if type(tensor) is not torch.Tensor and _name_of(type(tensor)) == "DTensor":  # Each rank has only its shard.
            return storages(tensor._local_tensor)
        return [_storage(tensor)]
    except RuntimeError:
        parts = _SPARSE_PARTS.get(_layout(tensor), ()) if type(tensor) in (torch.Tensor, torch.nn.Parameter) else ()
        return [_storage(getattr(_Base, part)(tensor)) for part in parts]


def locate(storage: torch.UntypedStorage) -> Location | None:
    """None for one without memory: empty, meta, fake, or a wrapper around other tensors."""
    device = storage.device
    name = _device_names.get(device) or _device_names.setdefault(device, "cpu" if device.type == "cpu" else str(device))
    if name == "meta":
        place = getattr(getattr(storage, SIMULATED, None), "place", None)
        return Location(*place) if place else None
    try:
        address, count = storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        return None
    return Location(name, address, count) if address and count else None


def places(tensor: Any) -> list[Location]:
    return [place for storage in storages(tensor) if (place := locate(storage))]


def is_from_allocator(storage: torch.UntypedStorage) -> bool:
    """Memory borrowed from NumPy or a buffer cannot be resized. Shared memory reports its own birth and death."""
    return bool(storage.resizable() or _C.StorageBase.is_shared(storage))


def has_graph(tensor: Any) -> bool:
    """Reading `grad_fn` instead would wrap the node, and freeing a long chain of wrapped nodes overflows the stack."""
    try:
        return not _is_leaf(tensor)
    except RuntimeError as error:  # A view whose base was changed in place, or what PyTorch 2.9 leaves of garbage.
        return "undefined tensor" not in str(error)


def gradient(tensor: Any) -> Any:
    """`.grad`, without the warning that non-leaves give. Other threads must be `held_back`."""
    return None if has_graph(tensor) and not _retains_grad(tensor) else _grad(tensor)


def drop_gradient(tensor: Any) -> None:
    """Freeing it only after the assignment means that no other thread can find it half freed."""
    kept = tensor.grad
    tensor.grad = None
    del kept


def requires_grad(tensor: Any) -> bool:
    return bool(_Base.requires_grad.__get__(tensor))


def is_plain_float(tensor: Any) -> bool:
    return bool(_Base.is_floating_point(tensor)) and not requires_grad(tensor)


def element_count(tensor: Any) -> int:
    try:
        return int(_Base.numel(tensor))
    except (RuntimeError, TypeError):
        return 0


def shaped(tensor: Any, name: str = "") -> Shaped | None:
    """None for one that has no plain shape."""
    try:
        shape, dtype = tuple(map(int, _Base.size(tensor))), str(_Base.dtype.__get__(tensor)).removeprefix("torch.")
    except (RuntimeError, TypeError, ValueError):
        return None
    return Shaped(name, shape, dtype, element_bytes(tensor))


def count_nonzero(tensor: Any) -> float:
    """The norm needs no temporary. 0 where the values cannot be read."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return float(torch.linalg.vector_norm(tensor, 0)) if is_plain and tensor.dtype != torch.float16 else 0


def gradient_hooks(tensor: Any) -> Any:
    return _Base._backward_hooks.__get__(tensor)


def hook_first(tensor: Any, hook: Callable[[Any], None]) -> Callable[[], None]:
    """Put a hook before the tensor's own, which C++ calls in the order in which they were added. Returns the undo."""
    hooks = gradient_hooks(tensor)
    theirs = dict(hooks)
    hooks.clear()
    hooks.update({-1: hook} | theirs)
    return lambda: hooks.pop(-1, None)


def element_bytes(tensor: Any) -> int:
    """What a compact copy would take."""
    return element_count(tensor) * int(_Base.element_size(tensor))


def sighting(tensor: Any) -> Sighting | None:
    """None for a view of a part of its storage."""
    found, form = places(tensor), shaped(tensor)
    is_whole = form is not None and len(found) == 1 and found[0].size == form.bytes
    return Sighting(clock.now(), found[0].device, found[0].address, form) if form and is_whole else None


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that takes no memory until it is written to. Memory from NumPy or a file cannot be shared that way."""
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.device.type in ("cpu", "cuda")
    return torch._lazy_clone(tensor) if is_whole and tensor.untyped_storage().resizable() else tensor.clone()


def shares_until_written(tensor: torch.Tensor) -> bool:
    return bool(_C._is_cow_tensor(tensor))
