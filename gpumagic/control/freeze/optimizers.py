"""Find the optimizer inside a trainer's wrapper, and give an optimizer weights that it was built without."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gpumagic.internals import modules

_MOST_WRAPPERS = 8


def unwrapped(value: Any) -> Any:
    """Accelerate and Lightning wrap an optimizer, and Lightning also keeps a single one in a list."""
    for _ in range(_MOST_WRAPPERS):
        if type(value) in (list, tuple) and len(value) == 1:
            value = value[0]
        own = vars(value) if issubclass(type(value), Optimizer) else {}
        inner = next((own[name] for name in ("optimizer", "_optimizer") if isinstance(own.get(name), Optimizer)), None)
        if inner is None or value.param_groups is not inner.param_groups:
            break
        value = inner
    return value


def missing(weights: Iterable[Any], optimizers: Iterable[Optimizer]) -> list[Any]:
    owned = {id(weight) for optimizer in optimizers for weight in modules.parameters_of(optimizer)}
    return [weight for weight in weights if id(weight) not in owned]


def add(weights: Sequence[Any], optimizer: Optimizer, models: Iterable[nn.Module]) -> None:
    """A new group would break `LambdaLR` and `OneCycleLR`. Each joins the group with most tensors of its kind."""
    named = [pair for model in models for pair in model.named_parameters()]
    names, order = {id(weight): name for name, weight in named}, {id(pair[1]): at for at, pair in enumerate(named)}
    for is_flat in (True, False):

        def likeness(group: dict[str, Any], is_flat: bool = is_flat) -> tuple[int, bool]:
            return sum((each.dim() <= 1) == is_flat for each in group["params"]), is_flat != bool(
                group.get("weight_decay")
            )

        group = max(optimizer.param_groups, key=likeness)
        positions = [order.get(id(each), -1) for each in group["params"]]
        is_in_order = -1 not in positions and positions == sorted(positions)
        for weight in (each for each in weights if (each.dim() <= 1) == is_flat):
            # A saved state goes by position, and must suit an optimizer that is built from the thawed model.
            own = order.get(id(weight)) if is_in_order else None
            at = sum(own is None or order.get(id(each), 0) < own for each in group["params"])
            group["params"].insert(at, weight)
            if "param_names" in group:
                group["param_names"].insert(at, names.get(id(weight), ""))
