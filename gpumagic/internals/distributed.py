"""What DistributedDataParallel's reducer knows."""

from typing import Any


def outside_the_reducer(wrapper: Any) -> set[int]:
    """The ids of the parameters that were frozen when the model was wrapped, whose gradients are never averaged."""
    everything = {id(weight) for weight in wrapper.module.parameters()}
    if wrapper._get_ddp_logging_data()["num_parameter_tensors"] == len(everything):
        return set()
    # This allocates the buckets once more, for a moment, which is why the count is tried first.
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return everything - {id(weight) for bucket in buckets for weight in bucket.parameters()}
