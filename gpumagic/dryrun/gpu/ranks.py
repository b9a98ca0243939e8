"""The first rank of a `torchrun` job. The others are taken to do the same, so nothing has to be sent."""

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from gpumagic.dryrun.gpu import sharding
from gpumagic.dryrun.gpu.tensor import Memory, Simulated, memory_of
from gpumagic.dryrun.world import world
from gpumagic.internals import distributed
from gpumagic.internals.patches import replace

_BACKEND = "simulated"


def install(ranks: int) -> None:
    if not dist.is_available():
        return
    world.ranks = ranks
    if ranks:
        sharding.install()
        distributed.pretend_accelerator()
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK"], "0"))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)))
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29500", TORCHELASTIC_RUN_ID="simulated")
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # The flight recorder cannot follow a group that is written in Python.
    start = dist.init_process_group

    def start_alone(
        backend: Any = None, init_method: Any = None, timeout: Any = None, world_size: int = -1, *_: Any, **__: Any
    ) -> None:
        if not ranks and world_size != 1:
            raise RuntimeError("this is a job of several processes. Add `--ranks N` to `gpumagic run`, `fix` or `fit`")
        world.note("Simulated the first rank, without NCCL's own buffers, which take some hundred MiB of each GPU")
        start(_BACKEND, store=vars(dist)["HashStore"](), rank=0, world_size=ranks or 1)

    dist.Backend.register_backend(_BACKEND, lambda store, rank, size, timeout: _Group(size), devices=["cpu", "cuda"])
    replace(dist, init_process_group=start_alone, is_nccl_available=lambda: True, get_backend=lambda *_: "nccl")
    distributed.replace_reducer(_Reducer, _Logger)
    start_group = dist.new_group
    for owner in (dist, dist.distributed_c10d):
        replace(owner, new_group=lambda ranks=None, *_, **__: start_group(ranks))


class _Done:
    """A collective that has finished."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


def _nothing_to_do(*_: Any, **__: Any) -> _Done:
    return _Done()


class _Group(dist.ProcessGroup if dist.is_available() else object):  # type: ignore[misc]
    """The names of its methods are PyTorch's, old and new."""

    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self._size = size

    broadcast = barrier = reduce = monitored_barrier = _nothing_to_do

    def allreduce(self, tensors: Any, options: Any = None) -> _Done:
        is_sum = getattr(options, "reduceOp", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
        if is_sum:
            for tensor in tensors:
                tensor.detach().mul_(self._size if tensor.dtype != torch.bool else True)
        return _Done()

    def allgather(self, outputs: Any, inputs: Any, options: Any = None) -> _Done:
        for of_all_ranks, own in zip(outputs, inputs, strict=False):
            for output in of_all_ranks:
                output.detach().copy_(own.detach())
        return _Done()

    def all_gather_single(self, output: Any, own: Any, options: Any = None) -> _Done:
        output.detach().view(self._size, -1).copy_(own.detach().reshape(1, -1))
        return _Done()

    def reduce_scatter_single(self, output: Any, whole: Any, options: Any = None) -> _Done:
        output.detach().view(-1).copy_(whole.detach().view(self._size, -1)[0])
        return _Done()

    allreduce_coalesced, gather = allreduce, allgather
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def size(self) -> int:
        return self._size

    def getBackendName(self) -> str:
        return "nccl"

    @property
    def group_name(self) -> str:
        return distributed.name_of_group(self)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cuda")]


class _Reducer:
    """Of DistributedDataParallel. For memory, it is one buffer as large as the trainable weights."""

    def __init__(self, weights: Sequence[Any], *arguments: Any) -> None:
        self.weights, self.are_views = weights, distributed.makes_gradients_views(arguments)
        self.size = sum(weight.nbytes for weight in weights)
        if self.are_views:
            self._buckets: Any = {id(weight): torch.empty_like(weight) for weight in weights}
            for weight in weights:
                weight.register_post_accumulate_grad_hook(self._move_to_bucket)
        else:
            self._buckets = Memory(memory_of(weights[0]).gpu, self.size) if isinstance(weights[0], Simulated) else None

    def _move_to_bucket(self, weight: Any) -> None:
        if weight.grad.data_ptr() != (bucket := self._buckets[id(weight)]).data_ptr():
            weight.grad = bucket.copy_(weight.grad)

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: False


class _Logger(_Done):
    def __init__(self, reducer: _Reducer) -> None:
        figures = {"num_parameter_tensors": len(reducer.weights)}
        logged = SimpleNamespace(strs_map={"bucket_sizes": str(reducer.size)}, ints_map=figures)
        self._get_ddp_logging_data = lambda: logged
