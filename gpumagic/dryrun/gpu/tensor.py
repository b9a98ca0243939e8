"""A tensor that is `meta:N` to C++ and `cuda:N` to Python. Large CPU tensors are simulated too, to save the RAM."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpumagic.dryrun.world import HOST, world
from gpumagic.internals import dispatch
from gpumagic.internals.tensors import SIMULATED
from gpumagic.record.units import KiB, MiB

META, CPU = torch.device("meta"), torch.device("cpu")
_empty_strided = torch.empty_strided  # From before it is wrapped.


class Memory:
    """Lives on the storage's Python object, so it dies exactly when the storage does."""

    __slots__ = ("geometry", "gpu", "number", "numbers", "place", "size", "values")

    def __init__(self, gpu: int, size: int, real_address: int = 0) -> None:
        self.gpu, self.size = gpu, size
        self.values: torch.UntypedStorage | None = None
        """The contents, for small tensors that were computed from known ones."""
        self.number, self.geometry, self.numbers = 0, tuple[int, ...](), dict[tuple[int, ...], int]()
        """See `numbering`: that of the tensor with this geometry, or those of known values by their geometries."""
        self.place: tuple[str, int, int] | None = None
        if gpu == HOST:
            world.host_bytes += size
        elif size:
            world.sizes.add(size)
            block = world.placed.pop((gpu, real_address), None) or world.gpus[gpu].allocate(size)
            self.place = (f"cuda:{gpu}", block[0], size)

    def __del__(self) -> None:
        if self.gpu == HOST:
            world.host_bytes -= self.size
        elif self.place:
            world.gpus[self.gpu].free(self.place[1])


def memory_of(tensor: Any) -> Memory:
    if type(tensor) is Simulated:
        storage = tensor.untyped_storage()
    else:
        with dispatch.no_torch_function():  # A subclass would take this for a use of its values.
            storage = tensor.untyped_storage()
    memory: Memory = getattr(storage, SIMULATED)
    return memory


@functools.cache
def native_device(gpu: int | None) -> torch.device:
    if gpu == HOST:
        return CPU
    return META if gpu is None else torch.device("meta", gpu)


@functools.cache
def shown_device(gpu: int) -> torch.device:
    return CPU if gpu == HOST else torch.device("cuda", gpu)


class Simulated(torch.Tensor):
    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    run_in_mode: Callable[..., Any]
    note_read: Callable[..., None] = lambda self: None

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only in a thread that the mode is not active in."""
        if operator is dispatch.ASK_DEVICE:
            return META if world.in_kernel else native_device(memory_of(args[0]).gpu)
        return cls.run_in_mode(operator, *args, **(kwargs or {}))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return META if world.in_kernel else shown_device(memory_of(self).gpu)

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return not world.in_kernel and memory_of(self).gpu != HOST

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return world.in_kernel

    def get_device(self) -> int:
        return memory_of(self).gpu

    def data_ptr(self) -> int:
        return (id(memory_of(self)) << 40) + int(self.storage_offset()) * self.element_size()

    def record_stream(self, stream: Any) -> None:
        pass

    def tolist(self) -> Any:
        return readable(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if self.is_cuda and not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
        return readable(self).numpy()

    def new_tensor(self, data: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Any:  # type: ignore[override]
        return torch.tensor(data, dtype=dtype or self.dtype, device=self.device if device is None else device, **rest)

    def __repr__(self) -> str:  # type: ignore[override]
        self.note_read()
        return f"tensor(<simulated>, size={tuple(self.shape)}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.note_read()
        return functools.partial(torch.empty, self.shape, dtype=self.dtype, device=self.device), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__.update(self.__dict__)
        return twin


def simulated(meta: torch.Tensor, gpu: int) -> Any:
    """`gpu` matters only if the storage is new."""
    storage = meta.untyped_storage()
    if not hasattr(storage, SIMULATED):
        setattr(storage, SIMULATED, Memory(gpu, storage.nbytes()))
    return dispatch.make_subclass(Simulated, meta)


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return _empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


@contextmanager
def for_real() -> Iterator[None]:
    with dispatch.no_dispatch(), dispatch.no_autocast(), dispatch.no_torch_function():
        yield


def value_of(tensor: Any) -> Any:
    """A real tensor with the contents, or None if they are not known. Call it inside `for_real`."""
    if not isinstance(tensor, Simulated):
        return tensor
    values = memory_of(tensor).values
    if values is None:
        return None
    real = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return real.set_(values, tensor.storage_offset(), tensor.shape, tensor.stride())


def most_known_bytes(tensor: torch.Tensor, gpu: int) -> int:
    """Up to this size, the values of a tensor of its type are worth knowing."""
    on_the_host, on_a_gpu = (MiB, 16 * KiB) if tensor.is_floating_point() else (64 * MiB, 4 * MiB)
    return on_the_host if gpu == HOST else on_a_gpu


def is_small(tensor: torch.Tensor, gpu: int) -> bool:
    return tensor.numel() * tensor.element_size() <= most_known_bytes(tensor, gpu)


def readable(tensor: Any) -> Any:
    with for_real():
        if (value := value_of(tensor)) is not None:
            return value
        world.note("Guessed zeros for a tensor's contents")
        world.guess_number(is_float=False)
        tensor.note_read()
        guess = world.course.guess
        width = tensor.shape[-1] if tensor.dim() else 1
        if guess is None:
            return torch.zeros((), dtype=tensor.dtype, device=CPU).expand(tensor.shape)
        row = torch.linspace(0.6, 0.9, width) if tensor.is_floating_point() else torch.full((width,), guess or 1)
        return row.to(CPU, tensor.dtype).view(tensor.shape[-1:]).expand(tensor.shape)
