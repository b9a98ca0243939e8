"""Send the user's objects to the child. Large tensors travel as shapes, and nothing here changes them."""

import functools
import io
import marshal
import os
import pickle
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import cloudpickle
import torch
from torch import nn
from tqdm.std import tqdm

from gpumagic.control.freeze import eval_mode
from gpumagic.dryrun.flow import rewriting
from gpumagic.dryrun.gpu.tensor import META, Memory, for_real, most_known_bytes, simulated
from gpumagic.dryrun.proof import numbering
from gpumagic.dryrun.sending.arrays import reduce_array
from gpumagic.dryrun.sending.caches import reduce_cache
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals import dispatch, tensors
from gpumagic.record.gaps import describe

GRAPH = "_gpumagic_graph"
"""On a tensor that had a graph: the memory that stands in for it."""
Reduce = Callable[[object], tuple[Any, ...] | None]


class Parcel:
    """The pickled variables, with the files that their code is from and the GPU storages that they hold."""

    def __init__(
        self, namespace: Mapping[str, Any], names: Iterable[str], shared_globals: Mapping[str, Any], reduce: Reduce
    ) -> None:
        self._reduce = reduce
        chosen = {name: namespace[name] for name in names if name in namespace}
        self.unsent: dict[str, str] = {}
        try:
            self._pack(chosen, shared_globals)
        except Exception:
            for name, value in chosen.items():
                try:
                    self._pack({name: value}, shared_globals)
                except Exception as error:
                    self.unsent[name] = describe(error)
            self._pack({name: value for name, value in chosen.items() if name not in self.unsent}, shared_globals)

    def _pack(self, variables: dict[str, Any], shared_globals: Mapping[str, Any]) -> None:
        pickler = _Pickler(buffer := io.BytesIO(), self._reduce)
        # The cell and the functions from earlier cells must share one dictionary of globals there too.
        theirs = pickler.globals_ref[id(shared_globals)] = {"__name__": "__main__"}
        pickler.dump((theirs, variables))
        self.data, self.files = buffer.getvalue(), pickler.files
        self.places = {(device, address) for device, address, _ in pickler.storages}
        self.modules, self.arrays = pickler.modules, tuple(pickler.arrays)


def unpack(data: bytes) -> dict[str, Any]:
    namespace, variables = pickle.loads(data)
    namespace.update(variables)
    return cast("dict[str, Any]", namespace)


class _Storage:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()
        self._most_known_bytes = most_known_bytes(tensor, HOST)  # Also for one that is on a GPU.

    def __reduce__(self) -> tuple[Any, ...]:
        storage, contents = self._storage, None
        if 0 < storage.nbytes() <= self._most_known_bytes:
            contents = bytearray(storage.nbytes())
            torch.frombuffer(contents, dtype=torch.uint8).untyped_storage().copy_(storage)
        return _rebuild_storage, (
            storage.nbytes(),
            HOST if storage.device.type == "cpu" else storage.device.index or 0,
            contents,
            storage.data_ptr(),
        )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, reduce: Reduce) -> None:
        super().__init__(file)
        self._reduce = reduce
        self.files: set[str] = set()
        self.modules: set[str] = set()
        self.arrays: list[Any] = []
        self.storages: dict[tuple[str, int, int], _Storage] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            self.modules.add(str(value.__module__))
        if kind is types.CodeType:  # cloudpickle would erase the file's name.
            self.files.add(value.co_filename)
            return rewriting.rebuilt, (marshal.dumps(value),)
        if reduced := self._reduce(value):
            return reduced
        if issubclass(kind, torch.optim.Optimizer):  # Its own state drops every attribute but three.
            return object.__new__, (kind,), {name: member for name, member in vars(value).items() if name != "step"}
        if issubclass(kind, nn.Module) and "_orig_mod" in vars(value).get("_modules", ()):
            return _same, (value._orig_mod,)
        if issubclass(kind, nn.Module) and nn.utils.parametrize.is_parametrized(value):  # It refuses to be pickled.
            return object.__new__, (kind,), vars(value)
        if issubclass(kind, io.TextIOBase) and kind is not io.StringIO and not value.closed and value.writable():
            return open, (os.devnull, "w")  # A progress bar's stream, or a log.
        if issubclass(kind, tqdm) and value.iterable is None:
            return functools.partial(tqdm, disable=True), ()
        if kind is weakref.ref:
            return (weakref.ref, (target,)) if (target := value()) is not None else (_dead_reference, ())
        if kind is types.MethodType and hasattr(value.__func__, "__wrapped__"):  # By name it would find itself.
            return types.MethodType, (value.__func__, value.__self__)
        if reduced := reduce_cache(value):
            return reduced
        if reduced := eval_mode.reduce_hold(value):
            return reduced
        if reduced := reduce_array(value, self.arrays):
            return reduced
        if tensors.is_tensor(value) and not nn.parameter.is_lazy(value) and not value.is_meta:
            return self._tensor(value)
        return super().reducer_override(value)

    def _tensor(self, tensor: Any) -> tuple[Any, ...]:
        kind = type(tensor)
        is_plain = dispatch.has_plain_storage(kind)
        if tensor.layout != torch.strided or not is_plain:
            raise TypeError(f"a {type(tensor).__name__} with layout {tensor.layout} cannot be simulated")
        key = tensors.locate(tensor.untyped_storage()) or (str(tensor.device), id(tensor), 0)
        geometry = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        attributes = vars(tensor) | ({GRAPH: []} if tensors.has_graph(tensor) else {})
        facts = (tensor.requires_grad, kind, tensors.gradient(tensor))
        # The attributes come afterwards, since they may lead back to the tensor.
        return (
            _rebuild_tensor,
            (self.storages.setdefault(key, _Storage(tensor)), geometry, *facts),
            attributes,
            None,
            None,
            _set_attributes,
        )


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _dead_reference() -> object:
    return weakref.ref(set[object]())


def _same(value: object) -> object:
    return value


def stand_in(gpu: int, address: int, size: int) -> torch.Tensor:
    """For a block on a real GPU that did not travel."""
    tensor: torch.Tensor = _rebuild_tensor(
        _rebuild_storage(size, gpu, None, address), (torch.uint8, 0, (size,), (1,)), False, torch.Tensor, None
    )
    return tensor


def _rebuild_storage(size: int, gpu: int, contents: bytearray | None, address: int) -> torch.UntypedStorage:
    with for_real():
        values = None if contents is None else torch.frombuffer(contents, dtype=torch.uint8).clone().untyped_storage()
        if gpu == HOST and (values is not None or not size):
            return values or torch.UntypedStorage(0)
        storage = torch.empty(size, dtype=torch.uint8, device=META).untyped_storage()
    memory = Memory(gpu if gpu == HOST else world.gpu_of(gpu), size, address)
    memory.values = values
    numbering.number_on_arrival(memory)
    setattr(storage, tensors.SIMULATED, memory)
    return storage


def _rebuild_tensor(storage: Any, geometry: Any, requires_grad: bool, kind: type, gradient: Any) -> Any:
    with for_real():
        tensor = torch.empty(0, dtype=geometry[0], device=storage.device).set_(storage, *geometry[1:])
        if storage.device.type == "meta":
            tensor = simulated(tensor, 0)
    if kind is nn.Parameter:
        tensor = nn.Parameter(tensor, requires_grad)
    else:
        if kind is torch.Tensor:
            tensor = tensor.requires_grad_(requires_grad)
        else:
            tensor = dispatch.as_class(kind, tensor, requires_grad)
    tensor.grad = gradient
    return tensor
