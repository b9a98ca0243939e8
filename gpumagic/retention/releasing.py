"""Find how to let go of a holder, given the path under which it is listed."""

import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpumagic.internals import modules, other_threads, tensors
from gpumagic.record.census import FAILED_FRAMES, FIGURES, GARBAGE, UNREACHABLE, as_typed, root_of
from gpumagic.retention import heap, object_layout
from gpumagic.retention.autograd_graphs import walk_graphs
from gpumagic.retention.roots import Root
from gpumagic.retention.take_census import take_census
from gpumagic.retention.walk import Node, Walk

_ALWAYS_RELEASED = re.compile(r"sys\.last_\w+|Out(\[\d+\])?|_{1,3}|_\d+|%run")
_CLEARABLE = (dict, list, deque, set)


class Release(NamedTuple):
    """`values` are what it lets go of."""

    actions: Sequence[Callable[[], object]] = ()
    values: Sequence[object] = ()
    remark: str = ""


def plan(path: str, roots: Sequence[Root]) -> Release | None:
    """None where nothing has this path. It raises `ValueError` for a part that cannot be changed."""
    if _ALWAYS_RELEASED.fullmatch(path) or path in (GARBAGE, FAILED_FRAMES):
        return Release()
    if path == UNREACHABLE:
        return Release(
            remark=f"`{path}` is held by C++ or by a library. Only a restart of the kernel is sure to free it."
        )
    if path == FIGURES:
        return Release(
            [functools.partial(pyplot.close, "all")] if (pyplot := sys.modules.get("matplotlib.pyplot")) else []
        )
    with other_threads.held_back(), tensors.undisturbed():
        own = [root for root in roots if root.path == root_of(path)]
        walk = Walk().run(own or roots)
        nodes = _nodes_at(as_typed(path), walk)
        if not nodes:
            return None
        actions = [action for node in nodes for action in _actions(node, walk.leaves.get(node, ()))]
        values = [
            leaf.value for node in nodes for leaf in (walk.leaves.get(node, ()) if node.value is None else [node])
        ]
    is_state = any(node.kind == "optimizer" for node in nodes)
    return Release(
        actions, values, f"`{root_of(path)}` starts again without its momentum and other state." if is_state else ""
    )


def break_graph_cycles(roots: Sequence[Root]) -> None:
    """After `p.sub_(p @ x)`, `p` and its graph hold each other in C++, where no collector looks."""
    with other_threads.held_back(), tensors.undisturbed():
        attached = (tensor for tensor in heap.all_tensors() if tensors.is_tensor(tensor) and tensors.has_graph(tensor))
        written = [tensor for tensor in attached if tensors.version(tensor) and tensor._base is None]
        walks = zip(written, walk_graphs([[tensor] for tensor in written]), strict=True)
        cyclic = [tensor for tensor, walked in walks if walked.is_cyclic]
    if cyclic:
        census = take_census(roots, {})
        named = (held for held in census.holdings if held.kind not in ("unreachable", "garbage"))
        reached = {census.storages[number].identity for holding in named for number in holding.reach}
        for tensor in cyclic:
            if reached.isdisjoint(storage.identity for storage in heap.storages_of(tensor)):
                tensor.detach_()


def _nodes_at(path: str, walk: Walk) -> list[Node]:
    wanted = re.compile(
        re.escape(path.removesuffix("[...]")).replace(r"\[\.\.\.\]", r"\[\d+\]")
        + (r"(\[\d+\])?" if path.endswith("[...]") else "")
    )
    anchors = [node for node in walk.leaves if wanted.fullmatch(node.path)]
    depth = len(re.findall(r"[.\[]", path))
    others = (*walk.nodes.values(), *walk.long_texts, *(leaf for leaves in walk.leaves.values() for leaf in leaves))
    near = (node for node in others if node and node.depth <= depth and not _is_hidden(node))
    return anchors or list(dict.fromkeys(node for node in near if wanted.fullmatch(node.path)))


def _is_hidden(node: Node) -> bool:
    return any(above.step == "[...]" for above in node.chain())


def _actions(node: Node, leaves: Sequence[Node]) -> list[Callable[[], object]]:
    """A container is emptied, so that its owner can go on using it. Anything else is set to None."""
    value = node.value
    owner = node.parent.value if node.parent else None
    if node.kind == "gradients":
        return [functools.partial(setattr, leaf.parent.value, "grad", None) for leaf in leaves if leaf.parent]
    if node.step == ".grad" and tensors.is_tensor(owner):
        return [functools.partial(setattr, owner, "grad", None)]
    if object_layout.is_cache(type(value)):
        return [value.cache_clear]
    if node.step != ".param_groups":  # An optimizer is no use without them.
        if issubclass(type(value), _CLEARABLE):
            return [value.clear]
        if setters := _setters(owner, value):
            return setters
    raise ValueError(f"`{node.path}` cannot be released on its own. Release all of `{node.root.path}` instead.")


def _setters(owner: Any, value: object) -> list[Callable[[], object]]:
    kind = type(owner)
    if issubclass(kind, dict | list):
        pairs = dict.items(owner) if issubclass(kind, dict) else enumerate(owner)
        return [functools.partial(owner.__setitem__, key, None) for key, item in pairs if item is value]
    if issubclass(kind, tuple) or owner is None:
        return []
    shape = object_layout.ClassShapes().of(kind)
    named = object_layout.attributes(owner, shape) if not issubclass(kind, type) else list(vars(owner).items())
    assign: Any = object.__setattr__  # It works for a frozen dataclass too.
    if modules.is_module(owner) or shape.form is object_layout.Form.NAMESPACE:
        assign = setattr
        if modules.is_module(owner):
            named += [pair for name in modules.TABLES for pair in modules.table(owner, name)]
    return [functools.partial(assign, owner, name, None) for name, member in named if member is value]
