"""The shortest `%freeze` line that reproduces a model's state."""

from collections import Counter

from gpumagic.control.freeze import running_stats
from gpumagic.control.freeze.panel_rows import Layout, State
from gpumagic.control.path_names import sliced
from gpumagic.internals import modules


def recipe(layout: Layout) -> str:
    """Empty when nothing is frozen. It may be two lines, the first for parameters that started out frozen."""
    thaw = [f"%unfreeze {layout.path} --all"] if layout.has_thawed else []
    if layout.state(0) in ("trainable", "empty"):
        return "".join(thaw)
    frozen, trainable = (" ".join(_cover(layout, state)) for state in ("frozen", "trainable"))
    paths = min(frozen, f"{layout.path} --except {trainable}", key=len)
    members = ((index, part.reference()) for index, part in enumerate(layout.parts))
    holdable = ((index, module) for index, module in members if module is not None and running_stats.can_hold(module))
    held = [running_stats.is_held(module) for index, module in holdable if layout.state(index) == "frozen"]
    return "\n".join([*thaw, f"%freeze {paths}{' --live-stats' if held and not any(held) else ''}"])


def _cover(layout: Layout, state: State) -> list[str]:
    found: list[tuple[int, str]] = []
    """The parent, and the step from it."""
    if layout.state(0) == state:
        return [layout.path]
    pending = [0]
    while pending:
        part = layout.parts[index := pending.pop()]
        own = layout.flags[part.first_weight : part.first_weight + part.own_weights]
        if (state == "trainable") in own and (module := part.reference()) is not None:
            steps = (step for step, _ in modules.members(module, "_parameters"))
            found += [(index, step) for step, flag in zip(steps, own, strict=False) if flag == (state == "trainable")]
        states = [(child, layout.state(child)) for child in part.children]
        found += [(index, layout.parts[child].step) for child, its in states if its == state]
        pending += [child for child, its in states[::-1] if its == "mixed"]
    patterns = _patterns(layout, found)
    rest = (layout.path_of(parent) + step for parent, step in found if step not in patterns)
    return [f"{layout.path}.**{step}" for step in patterns] + sliced(rest)


def _patterns(layout: Layout, found: list[tuple[int, str]]) -> list[str]:
    """Names, like `.bias` or `.lora_A`, that are wanted wherever they occur."""
    wanted = Counter(step for _, step in found if step.startswith(".") and "[" not in step)
    if max(wanted.values(), default=0) < 3:
        return []
    everywhere = Counter(part.step for index, part in enumerate(layout.parts) if layout.state(index) != "empty")
    for part in layout.parts:
        if part.own_weights and (module := part.reference()) is not None:
            everywhere.update(f".{name}" for name, _ in modules.table(module, "_parameters"))
    return [step for step, times in wanted.items() if times >= 3 and times == everywhere[step]]
