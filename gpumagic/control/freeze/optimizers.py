"""Find the optimizer inside a trainer's wrapper, and give an optimizer weights that it was built without."""

import gc
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from gpumagic.internals import modules
from gpumagic.record.weight_paths import prefixes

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


class Place(NamedTuple):
    name: str
    optimizer: Optimizer
    group: dict[str, Any]


def add(
    weights: Sequence[Any], known: Mapping[str, Optimizer], models: Iterable[nn.Module], rate: float | None = None
) -> list[Place]:
    """Each joins its nearest neighbour's group. With a `rate`, it gets a copy of that group instead.

    Returns where they have come. A weight of a model that no optimizer has any part of is left out.
    """
    named = [(f"{at}.{name}", weight) for at, model in enumerate(models) for name, weight in model.named_parameters()]
    names = {id(weight): name for name, weight in named}
    order = {id(pair[1]): at for at, pair in enumerate(named)}
    homes, taken, copies = _homes(weights, known, names, order), dict[int, Place](), dict[int, Place]()
    for weight in weights:
        if id(weight) not in homes:
            continue
        place = homes[id(weight)]
        if rate is not None:
            _take_out(weight, place.group)
            if id(place.group) not in copies:
                copies[id(place.group)] = place._replace(group=_copy_of(place, rate))
            place = copies[id(place.group)]
        _insert(weight, place.group, names.get(id(weight), "").partition(".")[2], order)
        taken[id(place.group)] = place
    return list(taken.values())


def _homes(
    weights: Sequence[Any], known: Mapping[str, Optimizer], names: dict[int, str], order: dict[int, int]
) -> dict[int, Place]:
    """The nearest is in the smallest module around it, of its kind if possible, since biases often have no decay."""
    places = {
        id(weight): (Place(name, optimizer, group), weight)
        for name, optimizer in known.items()
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    inside: defaultdict[str, list[int]] = defaultdict(list)
    for key in places.keys() & names.keys():
        for prefix in prefixes(names[key]):
            inside[prefix].append(key)
    found = {}
    for weight in weights:
        around = (inside[prefix] for prefix in prefixes(names.get(id(weight), ""))[::-1] if prefix in inside)
        neighbours = next(around, None) or (list(places) if len(known) == 1 else [])
        distances = {
            key: ((places[key][1].dim() <= 1) != (weight.dim() <= 1), abs(order.get(key, 0) - order.get(id(weight), 0)))
            for key in neighbours
        }
        if distances:
            nearest = min(distances, key=distances.__getitem__)
            is_other_kind = distances[nearest][0]
            found[id(weight)] = _for_its_kind(weight, places[nearest][0]) if is_other_kind else places[nearest][0]
    return found


def _for_its_kind(weight: Any, place: Place) -> Place:
    """A trainer keeps a group without decay for biases and norms, at the same rate, even while that is empty."""
    has_decay = weight.dim() > 1
    alike = (
        group for group in (place.group, *place.optimizer.param_groups) if group.get("lr") == place.group.get("lr")
    )
    return place._replace(
        group=next((sibling for sibling in alike if bool(sibling.get("weight_decay")) == has_decay), place.group)
    )


def _insert(weight: Any, group: dict[str, Any], name: str, order: dict[int, int]) -> None:
    """A saved state goes by position, and must suit an optimizer that is built from the thawed model."""
    positions = [order.get(id(member), -1) for member in group["params"]]
    is_in_order = id(weight) in order and -1 not in positions and positions == sorted(positions)
    at = bisect_left(positions, order[id(weight)]) if is_in_order else len(positions)
    group["params"].insert(at, weight)
    if "param_names" in group:
        group["param_names"].insert(at, name)


def _take_out(weight: Any, group: dict[str, Any]) -> None:
    for at in [at for at, member in enumerate(group["params"]) if member is weight]:
        del group["params"][at]
        if "param_names" in group:
            del group["param_names"][at]


def _copy_of(place: Place, rate: float) -> dict[str, Any]:
    """An empty group that follows the same schedule at another height. Schedulers keep a list entry for each group."""
    groups, old = place.optimizer.param_groups, place.group
    factor = rate / (float(old["lr"]) or float(old.get("initial_lr", 0)) or rate)

    def scaled(name: str, value: Any) -> Any:
        is_rate = ("lr" in name.split("_") or "lrs" in name or name == "base_values") and name != "lr_decay"
        return value * factor if is_rate and isinstance(value, int | float | torch.Tensor) else value

    position = next(at for at, candidate in enumerate(groups) if candidate is old)
    tables = {
        id(entries): (name, entries)
        for scheduler in _schedulers_of(place.optimizer)
        for name, entries in vars(scheduler).items()
        if type(entries) is list and len(entries) == len(groups) and re.search("lr|momentum|base_values", name)
    }
    for name, entries in tables.values():
        entries.append(scaled(name, entries[position]))
    groups.append(
        {name: [] if name in ("params", "param_names") else scaled(name, value) for name, value in old.items()}
    )
    if not float(old["lr"]) and not old.get("initial_lr"):
        groups[-1]["lr"] = rate
    return groups[-1]


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    """Named or not, as a trainer's is. One that lacked an entry would raise at its next step."""
    objects = gc.get_objects()
    kinds = {id(kind) for kind in {id(type(value)): type(value) for value in objects}.values() if _is_a_scheduler(kind)}
    everything = (value for value in objects if id(type(value)) in kinds)
    return [value for value in everything if unwrapped(getattr(value, "__dict__", {}).get("optimizer")) is optimizer]


def _is_a_scheduler(kind: type) -> bool:
    return any("Scheduler" in base.__name__ for base in kind.__mro__)


def having_part_of(models: Iterable[nn.Module], known: Mapping[str, Optimizer]) -> dict[str, Optimizer]:
    ours = {id(weight) for model in models for weight in model.parameters()}
    return {
        name: optimizer
        for name, optimizer in known.items()
        if not ours.isdisjoint(map(id, modules.parameters_of(optimizer)))
    }


def in_words(places: Iterable[Place]) -> str:
    rates: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for place in places:
        rates[place.name][f"{float(place.group['lr']):.3g}" if place.group.get("lr") is not None else "its own"] = None
    return " and ".join(f"`{name}`, at a learning rate of {' or '.join(rate)}" for name, rate in rates.items())
