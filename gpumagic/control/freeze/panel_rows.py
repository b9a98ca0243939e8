"""What will happen to one part of a model in the next step, and what that costs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpumagic.control.freeze import running_stats, schedules
from gpumagic.control.freeze.model_state import ModelState, State
from gpumagic.control.offload_recompute import class_swap
from gpumagic.internals import modules

NO_OPTIMIZER, MOVING, HELD_WHILE_TRAINING = "in no optimizer", "statistics move", "trains, statistics held"
OLD_GRADIENTS = "old gradients move it"


@dataclass(frozen=True)
class Row:
    index: int
    name: str
    path: str
    kind: str
    depth: int
    has_children: bool
    state: State
    parameters: int
    trainable: int
    devices: str
    gradient_bytes: int
    optimizer_bytes: int
    """What the trainable parameters cost."""
    saved_bytes: int
    held_bytes: int
    """Of the frozen parameters' gradients and optimizer state: what is not there, and what still is."""
    activation_bytes: int | None
    alerts: tuple[str, ...]
    """Ways in which it, or a part of it, does not do what its state says."""
    marks: tuple[str, ...]


def row_of(model: ModelState, index: int, activations: Mapping[int, int] | None) -> Row:
    """`activations` are each module's own, by its id."""
    target, span = model.target(index), model.span(index)
    distinct = dict.fromkeys(model.first_use[span.start : span.stop])  # A tied weight counts once.
    trainable = [number for number in distinct if model.flags[number]]
    frozen = [number for number in distinct if not model.flags[number]]

    def total(values: list[int] | dict[int, int], over: list[int]) -> int:
        if isinstance(values, list):
            return sum(map(values.__getitem__, over))
        return sum(values[weight_number] for weight_number in values.keys() & over)

    held = total(model.gradients, frozen) + total(model.held_state, frozen)
    inside = {id(model.module(part_number)) for part_number in model.parts_in(index)} if activations else set()
    return Row(
        index=index,
        name=model.member(index)[0].removeprefix(".") or model.path,
        path=target.path,
        kind=type(target.value).__name__,
        depth=sum(1 for _ in model.lineage(index)) - 1,
        has_children=bool(model.children(index)),
        state=model.state(index),
        parameters=total(model.counts, list(distinct)),
        trainable=total(model.counts, trainable),
        devices=", ".join(sorted(map(str, set(model.devices[span.start : span.stop])))),
        gradient_bytes=total(model.sizes, trainable),
        optimizer_bytes=total(model.needed_state, trainable),
        saved_bytes=total(model.sizes, frozen) + total(model.needed_state, frozen) - held,
        held_bytes=held,
        activation_bytes=sum(activations.get(part_number, 0) for part_number in inside)
        if activations and inside
        else None,
        alerts=tuple(name for name, rows in alerts_in(model, index).items() if rows),
        marks=_marks(target.value),
    )


def alerts_in(model: ModelState, row: int) -> dict[str, list[int]]:
    """The rows at or under this one to which each applies."""
    unowned = [
        len(model.parts) + part_number
        for part_number in (model.span(row) if model.knows_optimizers else ())
        if model.flags[part_number] and model.first_use[part_number] not in model.needed_state
    ]
    moving, held, inside = [], [], model.parts_in(row)
    for part in filter(inside.__contains__, model.holdable):
        if (module := model.module(part)) is not None:
            state = model.state_around(part)
            if state == "frozen" and part not in model.held and running_stats.has_statistics(module):
                moving.append(part)
            if state in ("trainable", "mixed") and model.state(part) != "empty" and running_stats.would_move(module):
                held.append(part)
    stale = [
        len(model.parts) + index
        for index in model.gradients.keys() & model.needed_state.keys()
        if index in model.span(row) and not model.flags[index]
    ]
    return {NO_OPTIMIZER: unowned, OLD_GRADIENTS: stale, MOVING: moving, HELD_WHILE_TRAINING: held}


def _marks(value: Any) -> tuple[str, ...]:
    marks = [
        f"{schedule.rhythm.frozen}:{schedule.rhythm.trained} schedule" if schedule.rhythm.trained else "scheduled"
        for schedule in schedules.running
        if id(value) in schedule.ids
    ]
    if modules.is_module(value):
        marks += class_swap.describe(value) + ["statistics held"] * running_stats.would_move(value)
    return tuple(marks)
