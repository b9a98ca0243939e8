"""DataParallel's transport. Its own code still replicates, scatters and gathers."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import comm

from gpumagic.dryrun.gpu.cuda_api import OnDevice
from gpumagic.dryrun.gpu.tensor import shown_device
from gpumagic.dryrun.proof.numbering import as_one_operator
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals import dispatch
from gpumagic.internals.patches import replace


def install() -> None:
    replace(comm, scatter=_scatter, gather=_gather, broadcast_coalesced=_broadcast, reduce_add=_reduce)
    replace(sys.modules["torch.nn.parallel.data_parallel"], parallel_apply=_one_by_one)


def _scatter(tensor: Any, devices: Sequence[Any], chunk_sizes: Any = None, dim: int = 0, streams: Any = None) -> Any:
    chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(chunk.to(device) for chunk, device in zip(chunks, devices, strict=False))


@as_one_operator
def _gather(tensors: Sequence[Any], dim: int = 0, destination: Any = None) -> Any:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    return tensors[0].new_empty(
        shape, device=shown_device(HOST if destination in (-1, "cpu") else world.gpu_of(destination))
    )


def _broadcast(tensors: Sequence[Any], devices: Sequence[Any], buffer_size: int = 10 << 20) -> list[list[Any]]:
    """Small tensors travel together, and their copies are views of one block."""
    copies: list[dict[int, Any]] = [{} for _ in devices[1:]]
    for bucket in _buckets(tensors, buffer_size):
        flat = dispatch.flatten([tensor.detach() for tensor in bucket])
        for device, on_it in zip(devices[1:], copies, strict=True):
            views = dispatch.unflatten(flat.to(device), bucket)
            on_it.update({id(tensor): view.detach() for tensor, view in zip(bucket, views, strict=True)})
        del flat
    return [list(tensors), *([on_it[id(tensor)] for tensor in tensors] for on_it in copies)]


def _buckets(tensors: Sequence[Any], limit: int) -> list[list[Any]]:
    """As in C++, a bucket closes once it has reached the limit."""
    full: list[list[Any]] = []
    filling: dict[torch.dtype, tuple[list[Any], int]] = {}
    for tensor in tensors:
        bucket, size = filling.pop(tensor.dtype, ([], 0))
        bucket.append(tensor)
        size += tensor.numel() * tensor.element_size()
        if size >= limit:
            full.append(bucket)
        else:
            filling[tensor.dtype] = (bucket, size)
    return full + [bucket for bucket, _ in filling.values()]


@as_one_operator
def _reduce(inputs: Sequence[Any], destination: Any = None) -> Any:
    if len(inputs) == 1:
        return inputs[0]
    return torch.empty_like(inputs[0], device=shown_device(world.gpu_of(destination)))


def _one_by_one(replicas: Sequence[Any], inputs: Sequence[Any], keywords: Any = None, devices: Any = None) -> list[Any]:
    """Each replica has its own GPU, so the order does not change any GPU's peak."""
    outputs = []
    for replica, args, kwargs, device in zip(replicas, inputs, keywords or [{}] * len(replicas), devices, strict=False):
        with OnDevice(device):
            outputs.append(replica(*(args if isinstance(args, list | tuple) else (args,)), **kwargs))
    return outputs
