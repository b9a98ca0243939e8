"""A breadth-first walk from the roots, which sorts the tensors that it meets under the paths that a user would type."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from gpumagic.internals import call_stack, modules, tensors
from gpumagic.record.census import Kind, ModuleNames
from gpumagic.record.report import Category
from gpumagic.retention import object_layout
from gpumagic.retention.object_layout import ATOMS, Form, Shape
from gpumagic.retention.roots import Root

MOST_OBJECTS = 3_000_000
_LONGEST_PATH = 8
_FEW_KEYS = 6
_HIDDEN = "[...]"


class Node:
    """One way to reach a value. Below an `anchor`, everything is listed under the anchor's path."""

    __slots__ = ("anchor", "depth", "entry", "kind", "parent", "root", "step", "value")

    def __init__(self, value: Any, parent: "Node | None", step: str | int, root: Root) -> None:
        self.value, self.parent, self.step, self.root = value, parent, step, root
        self.depth: int = parent.depth + 1 if parent else 0
        self.anchor: Node | None = parent.anchor if parent else None
        self.entry: int | None = parent.entry if parent else None
        """Identifies the container entry, nearest the anchor, that this lies in."""
        self.kind: Kind | None = None

    def chain(self) -> list["Node"]:
        nodes, node = [self], self
        while node.parent:
            nodes.append(node := node.parent)
        return nodes[::-1]

    @property
    def path(self) -> str:
        steps = [f"[{node.step}]" if type(node.step) is int else str(node.step) for node in self.chain()]
        return "".join(steps[: steps.index(_HIDDEN)] if _HIDDEN in steps else steps)


class Walk:
    def __init__(self, limit: int = MOST_OBJECTS, into_models: bool = True) -> None:
        self.leaves: defaultdict[Node, list[Node]] = defaultdict(list)
        """Tensors and storages, by their anchor."""
        self.roles: dict[int, Category] = {}
        self.module_names: ModuleNames = {}
        self.modules: list[tuple[Node, Node]] = []
        """Each module, with the outermost one that contains it."""
        self.optimizers: list[Node] = []
        self.aliases: defaultdict[int, list[Node]] = defaultdict(list)
        self.long_texts: list[Node] = []
        """Attributes and variables that are large strings or bytes."""
        self.complete = True
        self._left, self._into_models = limit, into_models
        self._shapes = object_layout.ClassShapes()
        self._seen: dict[int, Node | None] = dict.fromkeys(map(id, call_stack.stack(sys._getframe())))
        self._queue: deque[Node] = deque()
        self._later: list[Node] = []
        self._own_anchors: list[Node] = []

    def __del__(self) -> None:
        # An anchor refers to itself, and that cycle would keep the user's tensors until the next collection.
        for node in self._own_anchors:
            node.anchor = None

    def _anchor(self, node: Node) -> None:
        if node.anchor is None:
            node.anchor = node
            self._own_anchors.append(node)

    def run(self, roots: Sequence[Root], with_hooks: bool = True) -> "Walk":
        """Models claim their parameters before anything else can, and IPython's own references come last."""
        plain = [root for root in roots if root.kind is None]
        plain.sort(key=lambda root: modules.naming_rank(root.value) if modules.is_module(root.value) else 2)
        hooks = [Root(path, table, "hooks") for path, table in modules.global_hooks().items() if with_hooks]
        for group in (plain, *([root] for root in (*hooks, *roots) if root.kind)):
            for root in group:
                node = Node(root.value, None, root.path, root)
                if root.kind:
                    node.kind = root.kind
                    self._anchor(node)
                if object_layout.is_long_text(root.value):
                    self.long_texts.append(node)
                self._meet(node)
            self._drain()
        return self

    @property
    def nodes(self) -> dict[int, Node | None]:
        """The first way to each object that was met, by its id."""
        return self._seen

    def _drain(self) -> None:
        while self._queue or self._later:
            if not self._queue:
                later, self._later = self._later, []
                for node in later:
                    self._open_late(node)
                continue
            node = self._queue.popleft()
            shape = self._shapes.of(type(node.value))
            if node.depth >= _LONGEST_PATH and shape.form is not Form.MODULE:
                self._anchor(node)
            if self._into_models or shape.form not in (Form.MODULE, Form.OPTIMIZER, Form.NAMESPACE):
                _OPENERS[shape.form](self, node, shape)

    def _meet(self, node: Node) -> None:
        value = node.value
        shape = self._shapes.known.get(id(type(value))) or self._shapes.of(type(value))
        if shape.form is Form.NOTHING:
            return
        self._left -= 1
        if self._left < 0:
            self.complete = False
            self._queue.clear()
            return
        is_leaf = shape.form is Form.TENSOR or shape.form is Form.STORAGE
        if is_leaf:
            self.leaves[node.anchor or node].append(node)
        if id(value) not in self._seen:
            self._seen[id(value)] = node
            if shape.form is not Form.STORAGE:
                self._queue.append(node)
        elif not is_leaf and (first := self._seen[id(value)]) and first.root is not node.root and not node.root.kind:
            self.aliases[id(value)].append(node)

    def _child(self, parent: Node, step: str | int, value: object, anchor: Node | None = None) -> Node:
        node = Node(value, parent, step, parent.root)
        node.anchor = parent.anchor or anchor
        return node

    def _entries(self, node: Node, entries: Iterable[tuple[str | int, object]], stays_open: bool = False) -> None:
        for step, value in entries:
            if id(type(value)) not in ATOMS:
                child = self._child(node, step, value, None if stays_open and not tensors.is_tensor(value) else node)
                if child.entry is None and child.anchor:
                    child.entry = id(value)
                self._meet(child)
                if not self.complete:
                    return

    def _attributes(self, node: Node, shape: Shape, pairs: Iterable[tuple[Any, object]], cut: bool = False) -> None:
        for name, value in pairs:
            if id(type(value)) in ATOMS:
                if not object_layout.is_long_text(value):
                    continue
            elif issubclass(type(value), dict) and not dict.__len__(value):  # type: ignore[arg-type]
                continue
            is_named = type(name) is str and name.isidentifier()
            is_hooks = is_named and name.endswith("_hooks")
            is_internal = not is_named or (name[0] == "_" and not shape.is_users and shape.form is Form.INSTANCE)
            child = self._child(node, f".{name}" if is_named else _HIDDEN, value, node if cut or is_internal else None)
            child.kind = "hooks" if is_hooks else None
            if id(type(value)) in ATOMS:
                self.long_texts.append(child)
            self._meet(child)
        if shape.is_users and id(shape.kind) not in self._seen:
            name = object_layout.name_of(shape.kind)
            self._seen[id(shape.kind)] = found = Node(shape.kind, None, name, Root(name, shape.kind))
            self._later.append(found)

    def _hidden(self, node: Node, values: Iterable[object]) -> None:
        for value in values:
            if id(type(value)) not in ATOMS:
                self._meet(self._child(node, _HIDDEN, value, node))

    def _open_tensor(self, node: Node, shape: Shape) -> None:
        if (gradient := tensors.gradient(node.value)) is not None:
            self._meet(self._child(node, ".grad", gradient))
            self.roles[id(gradient)] = "gradients"
        if inside := object_layout.parts(node.value):  # Attributes, hooks, or the tensors that a subclass wraps.
            self._hidden(node, inside)

    def _open_sequence(self, node: Node, shape: Shape) -> None:
        value, ordered = node.value, shape.base not in (set, frozenset)
        items = value if type(value) is list or type(value) is tuple else list(shape.base.__iter__(value))
        visited = object_layout.worth_visiting(items)
        self._entries(node, visited if ordered else ((_HIDDEN, item) for _, item in visited))
        if shape.kind is not shape.base:
            self._attributes(node, shape, object_layout.attributes(value, shape), cut=True)

    def _open_mapping(self, node: Node, shape: Shape) -> None:
        views: Any = (dict.keys(node.value), dict.values(node.value))
        keys, values = map(list[Any], views)  # In one step, so that no other thread gets in between.
        if any(key is _BUILTINS for key in keys[:8]):  # A module's globals.
            return
        # A few named entries, like {"train": [...], "val": [...]}, are separate things. Numbered ones are siblings.
        is_record = len(keys) <= _FEW_KEYS and all(type(key) is str and not any(map(str.isdigit, key)) for key in keys)
        entries = ((_key_step(keys[position]), value) for position, value in object_layout.worth_visiting(values))
        self._entries(node, entries, stays_open=is_record)
        self._entries(node, ((_HIDDEN, key) for _, key in object_layout.worth_visiting(keys)))
        if shape.kind is not dict:
            self._attributes(node, shape, object_layout.attributes(node.value, shape), cut=True)

    def _open_array(self, node: Node, shape: Shape) -> None:
        self._entries(
            node, ((_HIDDEN, item) for _, item in object_layout.worth_visiting(object_layout.array_parts(node.value)))
        )

    def _open_instance(self, node: Node, shape: Shape) -> None:
        named = object_layout.attributes(node.value, shape)
        self._attributes(node, shape, named)
        if shape.has_native_base:
            known = {id(value) for _, value in named} | {id(object_layout.own_dictionary(node.value, shape))}
            self._hidden(node, (part for part in object_layout.parts(node.value) if id(part) not in known))

    def _open_opaque(self, node: Node, shape: Shape) -> None:
        if object_layout.is_cache(shape.kind):
            (node.anchor or node).kind = (node.anchor or node).kind or "cache"
            self._entries(node, ((_HIDDEN, part) for part in object_layout.parts(node.value)))
        else:
            self._hidden(node, object_layout.parts(node.value))

    def _postpone(self, node: Node, shape: Shape) -> None:
        self._later.append(node)

    def _open_late(self, node: Node) -> None:
        shape = self._shapes.of(type(node.value))
        if shape.form is Form.OPTIMIZER:
            self._open_optimizer(node, shape)
        else:
            if node.anchor and issubclass(shape.kind, type):  # An instance or a method does not own its class.
                name = object_layout.name_of(node.value)
                node = Node(node.value, None, name, Root(name, node.value))
            self._attributes(node, shape._replace(is_users=False), object_layout.namespace_entries(node.value))

    def _open_optimizer(self, node: Node, shape: Shape) -> None:
        self.optimizers.append(node)
        named = dict(object_layout.attributes(node.value, shape))
        state: Any = named.get("state")
        if issubclass(type(state), dict):
            holder = self._child(node, ".state", named.pop("state"))
            holder.kind = "optimizer"
            self._anchor(holder)
            self._seen[id(state)] = holder
            self._entries(holder, (("[p]", value) for value in list(dict.values(state))))
        self._attributes(node, shape, named.items())

    def _open_module(self, top: Node, shape: Shape) -> None:
        if top.anchor is None:
            top.kind = "model"
        gradients = self._child(top, ".**.grad", None)
        gradients.kind = "gradients"
        pending: list[tuple[Node, str, int | None]] = [(top, top.path, None)]
        while pending:
            node, path, parent = pending.pop()
            module, shape = node.value, self._shapes.of(type(node.value))
            identity = id(modules.identity(module))
            self.module_names.setdefault(identity, (path, object_layout.name_of(shape.kind), parent))
            self.modules.append((node, top))
            self._open_weights(node, top, gradients)
            for step, member in reversed(modules.members(module, "_modules")):
                child = self._child(node, step, member)
                if id(member) in self._seen and not self._is_waiting(member, top):
                    self._meet(child)
                else:
                    self._seen[id(member)] = child
                    pending.append((child, path + step, identity))
            state = modules.state(module)
            self._attributes(
                node, shape, [(name, value) for name, value in state.items() if name not in modules.TABLES]
            )

    def _is_waiting(self, member: Any, top: Node) -> bool:
        """A variable that names part of a model, like `layer = model[0]`, gives way to the model."""
        first = self._seen[id(member)]
        if first is None or id(modules.identity(member)) in self.module_names or first.root is top.root:
            return False
        self.aliases[id(member)].append(first)
        first.value = None
        return True

    def _open_weights(self, node: Node, top: Node, gradients: Node) -> None:
        for table in ("_parameters", "_buffers"):
            for step, tensor in modules.members(node.value, table):
                if not tensors.is_tensor(tensor):
                    continue
                self.roles[id(tensor)] = "parameters"
                # A buffer with a graph is a finding in itself, so it keeps its own path.
                child = self._child(node, step, tensor, None if tensors.has_graph(tensor) else top)
                self.leaves[child.anchor or child].append(child)
                self._seen[id(tensor)] = child
                if (gradient := tensors.gradient(tensor)) is not None:
                    self.roles[id(gradient)] = "gradients"
                    holder = self._child(child, ".grad", gradient)
                    holder.anchor = top.anchor or gradients
                    self._meet(holder)
                self._hidden(child, object_layout.parts(tensor))


def _key_step(key: object) -> str:
    return f"[{key!r}]" if type(key) is int or (type(key) is str and len(key) <= 60) else _HIDDEN


_BUILTINS = sys.intern("__builtins__")
_OPENERS = {
    Form.NOTHING: lambda *_: None,
    Form.TENSOR: Walk._open_tensor,
    Form.MODULE: Walk._open_module,
    Form.OPTIMIZER: Walk._postpone,
    Form.NAMESPACE: Walk._postpone,
    Form.MAPPING: Walk._open_mapping,
    Form.SEQUENCE: Walk._open_sequence,
    Form.ARRAY: Walk._open_array,
    Form.INSTANCE: Walk._open_instance,
    Form.OPAQUE: Walk._open_opaque,
}
