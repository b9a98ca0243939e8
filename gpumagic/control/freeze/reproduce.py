"""The lines that give a model its present flags and holds, whatever state it is in before them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpumagic.control.freeze.model_state import ModelState, State
from gpumagic.control.path_names import sliced
from gpumagic.internals import modules


def recipe(model: ModelState) -> str:
    """One line unfreezes and one freezes, and between them they reach everything. Any others put exceptions right."""
    if model.state(0) == "empty":
        return ""
    frozen, trainable = _cover(model, "frozen"), _cover(model, "trainable")
    others = f"{model.path} --except"
    if not frozen or not trainable:
        thawed, fixed = (model.path, "") if trainable else ("", model.path)
        return _lines(model, thawed, fixed, set(_parts_in(model, frozen)))
    frozen_paths, trainable_paths = _paths(model, frozen), _paths(model, trainable)
    outside = set(range(len(model.parts))) - set(_parts_in(model, trainable))
    return min(
        _lines(model, f"{others} {frozen_paths}", frozen_paths, set(_parts_in(model, frozen))),
        _lines(model, trainable_paths, f"{others} {trainable_paths}", outside, spares_shared=True),
        key=len,
    )


def _lines(model: ModelState, thawed: str, fixed: str, reached: set[int], spares_shared: bool = False) -> str:
    """`reached` are the parts that the second line covers whole."""
    identity = {part: id(model.module(part)) for part in model.holdable}
    covered = {identity[part] for part in identity if part in reached}
    covered -= {identity[part] for part in identity if part not in reached and spares_shared}
    wanted = {identity[part] for part in model.held}
    is_live = 2 * len(covered & wanted) < len(covered)
    lines = [f"%unfreeze {'-q ' if fixed else ''}{thawed} --all"] if thawed else []
    if fixed:
        lines.append(f"%freeze {fixed}{' --live-stats' if is_live else ''}")
    held = set() if is_live else covered
    too_frozen = dict[int, None]()
    for part in model.holdable:  # Outer ones first, since a line reaches all that is under its path.
        if (is_held := identity[part] in wanted) != (identity[part] in held):
            inside = {identity[inner] for inner in model.parts_in(part) if inner in identity}
            held = held | inside if is_held else held - inside
            too_frozen |= {len(model.parts) + inner: None for inner in model.span(part) if model.flags[inner]}
            _add(lines, model.path_of(part), "" if is_held else " --live-stats")
    return "\n".join(
        [*lines, *([f"%unfreeze -q {' '.join(map(model.path_of, too_frozen))} --all"] if too_frozen else [])]
    )


def _add(lines: list[str], path: str, option: str) -> None:
    if lines[-1].startswith("%freeze -q ") and lines[-1].endswith(" --live-stats") == bool(option):
        lines[-1] = f"{lines[-1].removesuffix(option)} {path}{option}"
    else:
        lines.append(f"%freeze -q {path}{option}")


def _parts_in(model: ModelState, rows: list[int]) -> Iterable[int]:
    return (part for row in rows for part in model.parts_in(row))


def _cover(model: ModelState, state: State) -> list[int]:
    """The outermost rows that are in this state."""
    found, pending = [], [0]
    while pending:
        if (its := model.state(row := pending.pop())) == state:
            found.append(row)
        elif its == "mixed":
            pending += model.children(row)[::-1]
    return found


def _paths(model: ModelState, rows: list[int]) -> str:
    return " ".join(model.path + inner for inner in _from(model, 0, {row: model.member(row)[0] for row in rows}))


def _from(model: ModelState, top: int, steps: dict[int, str]) -> list[str]:
    """The ways from `top` to these rows, which are under it. `steps` has the last step of each."""
    if top in steps:
        return [""]
    patterns, below = _patterns(model, top, steps.values()), defaultdict[int, dict[int, str]](dict)
    for row, step in steps.items():
        if step not in patterns:
            below[next(above for above in model.lineage(row) if model.parent(above) == top)][row] = step
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for child, inside in below.items():
        for rest in _from(model, child, inside):
            alike[rest].append(model.member(child)[0])
    return [f".**{step}" for step in patterns] + [first + rest for rest in alike for first in sliced(alike[rest])]


def _patterns(model: ModelState, top: int, steps: Iterable[str]) -> list[str]:
    """Names, like `.bias` or `.lora_A`, that are wanted wherever they occur under `top`."""
    wanted = Counter(step for step in steps if step.startswith(".") and "[" not in step)
    if max(wanted.values(), default=0) < 2:
        return []
    inside = model.parts_in(top)
    everywhere = Counter(model.parts[inner].step for inner in inside[1:] if model.span(inner) or _holds(model, inner))
    for inner in inside:
        if model.parts[inner].own_weights and (module := model.module(inner)) is not None:
            everywhere.update(f".{name}" for name, _ in modules.table(module, "_parameters"))
    everywhere.update(f".{key[2:-2]}" for key in list(everywhere) if key.startswith("['"))
    return [step for step, times in wanted.items() if times >= 2 and times == everywhere[step]]


def _holds(model: ModelState, part: int) -> bool:
    inside = model.parts_in(part)
    return any(map(inside.__contains__, model.holdable))
