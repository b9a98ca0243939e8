"""What DistributedDataParallel's reducer knows."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def outside_the_reducer(wrapper: Any) -> set[int]:
    """The ids of the parameters that were frozen when the model was wrapped, whose gradients are never averaged."""
    everything = {id(weight) for weight in wrapper.module.parameters()}
    if wrapper._get_ddp_logging_data()["num_parameter_tensors"] == len(everything):
        return set()
    # This allocates the buckets once more, for a moment, which is why the count is tried first.
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return everything - {id(weight) for bucket in buckets for weight in bucket.parameters()}


def is_wrapper(value: object) -> bool:
    """`issubclass` with an abstract base would hash the class, which may run the user's metaclass."""
    return type.__subclasscheck__(DistributedDataParallel, type(value)) and "logger" in vars(value)


def buckets(wrapper: Any) -> tuple[str, list[int], bool]:
    """The device and sizes of its gradient buckets, which no Python object shows, and whether they are final.

    The reducer replaces them once, in the second step.
    """
    logged = wrapper._get_ddp_logging_data()
    is_final = bool(wrapper._has_rebuilt_buckets)
    sizes = (logged.get("rebuilt_bucket_sizes") if is_final else None) or logged.get("bucket_sizes", "")
    shared = wrapper.gradient_as_bucket_view  # Then the gradients themselves lead to the buckets.
    return str(wrapper.device), [int(size) for size in sizes.split(",") if size.strip() and not shared], is_final


def has_several_ranks() -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )


def would_average(weights: Sequence[Any]) -> bool:
    """False if a wrapper has left any of them out. A trainer keeps its wrapper to itself, hence the search."""
    everything = gc.get_objects() if has_several_ranks() else ()
    wrappers = (value for value in everything if issubclass(type(value), torch.nn.parallel.DistributedDataParallel))
    return not any(id(weight) in left for left in map(outside_the_reducer, wrappers) for weight in weights)


def replace_reducer(reducer: type, logger: type) -> None:
    """For a simulation: the C++ parts of DistributedDataParallel, which would read values and talk to other ranks."""
    vars(torch.distributed).update(Reducer=reducer, Logger=logger)
    for name in ("_broadcast_coalesced", "_verify_params_across_processes", "_register_comm_hook"):
        vars(torch.distributed)[name] = lambda *_, **__: None
    vars(torch.distributed)["_compute_bucket_assignment_by_size"] = lambda *_: ([], [])


def makes_gradients_views(reducer_arguments: Sequence[Any]) -> bool:
    """From those after the weights."""
    return bool(reducer_arguments[6])


def name_of_group(group: Any) -> str:
    return str(torch.distributed.distributed_c10d._world.pg_names[group])


SHAPES_OF_SHARDS = ("torch.distributed.tensor._sharding_prop", "ShardingPropagator._propagate_tensor_meta_non_cached")
"""It runs operators on fake tensors."""


def local_part(tensor: Any) -> Any:
    return tensor._local_tensor


def pretend_accelerator() -> None:
    vars(torch._C)["_get_accelerator"] = lambda check=False: torch.device("cuda")
