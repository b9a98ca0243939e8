"""Paths such as `model.blocks[:6]` and `model.**.bias`. They are parsed and looked up, never evaluated."""

import difflib
import fnmatch
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from gpumagic.control.module_tree import ControlError, inner_name
from gpumagic.internals import modules, tensors
from gpumagic.record.units import listing

_STEP = re.compile(
    r"""\.(?P<name>[\w*]+(?:-[\w*]+)*)|\[\s*(?:(?P<star>\*)|(?P<index>-?\d+)|(?P<slice>-?\d*:-?\d*(?::-?\d*)?)"""
    r"""|'(?P<single>[^']*)'|"(?P<double>[^"]*)")\s*\]"""
)


@dataclass(frozen=True)
class Key:
    text: str


PathStep = str | int | slice | Key


@dataclass(frozen=True, eq=False)
class Target:
    """Something that a path reached. `path` is the full one, wrappers included."""

    path: str
    value: Any
    parent: "Target | None" = None

    def modules_above(self) -> list["Target"]:
        """The modules on the way here, this one included, outermost first."""
        found = self.parent.modules_above() if self.parent else []
        return [*found, self] if modules.is_module(self.value) else found

    @property
    def model(self) -> "Target":
        return next(iter(self.modules_above()), self)


def parse(path: str) -> tuple[str, list[PathStep]]:
    root = re.match(r"[^\W\d]\w*", path)
    position = root.end() if root else 0
    steps = list[PathStep]()
    while root and (found := _STEP.match(path, position)):
        steps.append(_step(found, path))
        position = found.end()
    if not root or position < len(path):
        raise ControlError(
            f"`{path}` is not a path, from `{path[position:]}` on. Write a variable, then names, indices, slices, "
            "keys, `*` or `**`, as in `model.blocks[:6].*`."
        )
    return root[0], steps


def _step(found: re.Match[str], path: str) -> PathStep:
    if found["slice"] is not None:
        bounds = slice(*(int(part) if part.strip("-") else None for part in found["slice"].split(":")))
        if bounds.step == 0:
            raise ControlError(f"`{path}` has a slice with a step of 0. Use 1 or more.")
        return bounds
    if found["index"]:
        return int(found["index"])
    return found["name"] or found["star"] or Key(found["single"] or found["double"] or "")


def resolve(path: str, namespace: Mapping[str, object]) -> list[Target]:
    """The modules and parameters that a path matches. A container stands for those in it."""
    name, steps = parse(path)
    if name not in namespace:
        models = [key for key, value in namespace.items() if modules.is_module(value) and key[:1] != "_"]
        raise ControlError(f"There is no variable `{name}`.{_nearest(name, {key: key for key in models})}")
    return follow(Target(name, namespace[name]), steps, path)


def model_at(path: str, namespace: Mapping[str, object]) -> nn.Module | None:
    with suppress(ControlError):
        (first, *rest) = resolve(path, namespace)
        if first.path == path and not rest and modules.is_module(first.value):
            model: nn.Module = first.value
            return model
    return None


def value_at(path: str, namespace: Mapping[str, object]) -> object:
    """Whatever it is. None unless the path leads to just one thing."""
    with suppress(ControlError, KeyError):
        reached = _reached(path, namespace)
        return reached[0].value if len(reached) == 1 else None
    return None


def _reached(path: str, namespace: Mapping[str, object]) -> list[Target]:
    """Things of any kind, and perhaps none. An unknown variable raises `KeyError`."""
    name, steps = parse(path)
    reached = [Target(name, namespace[name])]
    for step in steps:
        reached = [target for start in reached for target in _take(start, step)]
    return reached


def follow(start: Target, steps: list[PathStep], path: str) -> list[Target]:
    reached = [start]
    for step in steps:
        following = [target for other in reached for target in _take(other, step)]
        if not following:
            raise ControlError(f"`{path}` matches nothing: {_why_not(reached, step)}")
        reached = list(
            {(id(target.value), id(target.parent and target.parent.value)): target for target in following}.values()
        )
    found = [target for other in reached for target in _contents(other)]
    if not found:
        kind = type(reached[0].value).__name__
        raise ControlError(
            f"`{path}` is of type {kind}, not a module or a parameter. Name one, such as `model.encoder`."
        )
    return found


def members(target: Target) -> list[tuple[object, Target]]:
    """What one step can reach, by key."""
    value = target.value
    if modules.is_module(value):
        tables = ("_modules", "_parameters")
        keyed = [
            (key, *member)
            for name in tables
            for (key, _), member in zip(modules.table(value, name), modules.members(value, name), strict=True)
        ]
    elif issubclass(type(value), dict):
        keyed = [(key, f"[{key!r}]", item) for key, item in dict.items(value) if type(key) in (str, int)]
    elif issubclass(type(value), list | tuple):
        items = (list if issubclass(type(value), list) else tuple).__iter__(value)
        keyed = [(str(index), f"[{index}]", item) for index, item in enumerate(items)]
    else:
        keyed = [(key, f".{key}", item) for key, item in _attributes(value).items()]
    return [(key, Target(target.path + step, item, target)) for key, step, item in keyed]


def through_wrappers(target: Target) -> Iterator[Target]:
    """The target, then what it wraps, and so on."""
    yield target
    if modules.is_module(target.value) and (name := inner_name(target.value)):
        yield from through_wrappers(Target(f"{target.path}.{name}", modules.children(target.value)[name], target))


def _attributes(value: object) -> dict[str, Any]:
    if tensors.is_tensor(value) or isinstance(getattr(type(value), "__dict__", {}).get("__dict__"), property):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _take(target: Target, step: PathStep) -> list[Target]:
    if step == "**":
        return _everything_under(target)
    if step == "_modules" and modules.is_module(target.value):  # How a name that is no identifier is written.
        return [target]
    layers = list(through_wrappers(target))
    is_exact = isinstance(step, Key) or (isinstance(step, str) and "*" not in step)
    for layer in layers:
        # A wildcard or an index passes through a wrapper, unless that has parts of its own, like a LoRA layer.
        if (is_exact or layer is layers[-1] or len(members(layer)) > 1) and (found := _match(layer, step)):
            return found
    # `model.module.a` goes on working when DataParallel gives way to another wrapper.
    return [layers[-1]] if step == "module" and len(layers) > 1 else []


def _match(target: Target, step: PathStep) -> list[Target]:
    found = members(target)
    if isinstance(step, Key):
        return [member for key, member in found if key == step.text]
    if isinstance(step, str):
        named = [member for key, member in found if fnmatch.fnmatchcase(str(key), step)]
        if "*" in step:
            return [member for member in named if _contents(member) or _attributes(member.value)]
        if not named and modules.is_module(target.value):  # Such as a plain list of layers.
            plain = modules.state(target.value).get(step)
            if plain is not None and step not in modules.TABLES:
                return [Target(f"{target.path}.{step}", plain, target)]
            return []
        return named
    if issubclass(type(target.value), dict):
        return [member for key, member in found if key == step]
    is_numbered = bool(found) and all(str(key).isdecimal() for key, _ in found)  # As a scripted Sequential is.
    is_a_sequence = issubclass(type(target.value), nn.Sequential | nn.ModuleList | nn.ParameterList | list | tuple)
    if not (is_numbered or is_a_sequence):
        return []
    ordered = [member for _, member in found]
    if isinstance(step, slice):
        return ordered[step]
    return [ordered[step]] if -len(ordered) <= step < len(ordered) else []


def _everything_under(target: Target) -> list[Target]:
    found: dict[int, Target] = {}
    pending = [target]
    while pending:
        if id((each := pending.pop()).value) not in found:
            found[id(each.value)] = each
            pending += [member for _, member in members(each)[::-1] if modules.is_module(member.value)]
    return list(found.values())


def _is_weight(value: Any) -> bool:
    return tensors.is_tensor(value) and not tensors.has_graph(value)


def _contents(target: Target) -> list[Target]:
    if modules.is_module(target.value) or _is_weight(target.value):
        return [target]
    inside = members(target) if issubclass(type(target.value), list | tuple | dict) else []
    return [
        member
        for _, member in inside
        if modules.is_module(member.value) or issubclass(type(member.value), nn.Parameter)
    ]


def _why_not(reached: list[Target], step: PathStep) -> str:
    target = list(through_wrappers(reached[0]))[-1]
    where = f"`{target.path}`" if len(reached) == 1 else f"none of the {len(reached):,} before it"
    has = "has no" if len(reached) == 1 else "has"
    if isinstance(step, int | slice):
        return f"`{target.path}` has no such entry.{_nearest('', _names(reached[:1]))}"
    name = step.text if isinstance(step, Key) else step
    if modules.is_module(target.value) and name in dict(modules.table(target.value, "_buffers")):
        return f"`{name}` is a buffer, which never trains. Name its module, `{target.path}`, to hold it still."
    deeper = _names(_everything_under(reached[0]))
    hint = f" Did you mean `{deeper[name]}`?" if name in deeper else _nearest(name, _names(reached))
    return f"{where} {has} `{name}`.{hint}"


def _names(targets: list[Target]) -> dict[str, str]:
    found = (pair for target in targets for layer in through_wrappers(target) for pair in members(layer))
    return {str(key): target.path for key, target in list(found)[::-1] if _contents(target)}


def _nearest(name: str, paths: dict[str, str]) -> str:
    if near := difflib.get_close_matches(name, paths, cutoff=0.5):
        return f" Did you mean {' or '.join(f'`{paths[close]}`' for close in near)}?"
    return f" There is {listing([f'`{path}`' for path in list(paths.values())[::-1]], 6)}." if paths else ""


def completions(text: str, namespace: Mapping[str, object]) -> list[str]:
    """Paths that continue `text`."""
    head, dot, start = text.rpartition(".")
    if not dot:
        return [
            name
            for name, value in namespace.items()
            if name.startswith(text) and name[:1] != "_" and _contents(Target(name, value))
        ]
    try:
        reached = _reached(head, namespace)
    except (ControlError, KeyError):
        return []
    return [f"{head}.{key}" for key in list(_names(reached))[::-1] if key.startswith(start)]
