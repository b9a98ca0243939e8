"""Run one trial. It uses up the process."""

import ast
import asyncio
import dataclasses
import functools
import inspect
import linecache
import math
import random
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from gpumagic.capture.budget import Budget
from gpumagic.capture.calls.main_function import MainFunction
from gpumagic.capture.calls.measured_code import MeasuredCode, read_file
from gpumagic.capture.gpu import oom_errors
from gpumagic.capture.recording import Observers, Recording
from gpumagic.dryrun import command_line, first_call, machine, pinning, shell
from gpumagic.dryrun.flow import conditions, loaders, rewriting
from gpumagic.dryrun.gpu import fragmentation, layout
from gpumagic.dryrun.gpu.simulated_meter import SimulatedMeter, live_blocks
from gpumagic.dryrun.gpu_models import GpuModel
from gpumagic.dryrun.job import FUNCTION, NO_LIMIT, SPARE, Cell, Result, SimulationSetup, Trial, Work
from gpumagic.dryrun.proof import results
from gpumagic.dryrun.sending import transfer
from gpumagic.dryrun.world import OutOfTime, world
from gpumagic.internals import call_stack, collector, tensors, user_code
from gpumagic.record.census import Census
from gpumagic.record.gaps import describe
from gpumagic.record.names import stored_names
from gpumagic.record.trace import SourceFile
from gpumagic.record.units import listing, size
from gpumagic.retention import roots
from gpumagic.retention.loss_graph import read_loss_graph
from gpumagic.retention.observers import VariableScanner
from gpumagic.retention.take_census import take_census
from gpumagic.retention.walk import Walk

_MOST_NOTES = 30
_IN_AN_OPERATOR = ("_ops.py", "library.py", "dispatch.py")
_OVERFLOW = 3
"""On GPUs without a limit, a loop ends once it keeps so many times what the real ones have."""


def run(setup: SimulationSetup, trial: Trial, meter: SimulatedMeter) -> Result:
    changed = {file: SourceFile(None, lines) for file, lines in trial.files.items()}
    cells = (*setup.cells[:-1], *(trial.cells or setup.cells[-1:]))
    setup = dataclasses.replace(setup, cells=cells, sources=setup.sources | changed)
    setup = dataclasses.replace(setup, gpus=trial.gpus or setup.gpus)
    machine.show_sources(setup)
    machine.import_from(trial.files)
    gaps, cell = meter.gaps, setup.cells[-1]
    _set_limits(setup, trial)
    try:
        namespace, at_start = _set_the_scene(setup, trial)
    except (Exception, OutOfTime) as error:
        return _obstacle(error, "while bringing in what the cell needs")
    code = MeasuredCode(cell.text, 0, cell.number, lambda file: setup.sources.get(file) or read_file(file))
    scanner = VariableScanner(lambda: roots.variables(namespace))
    observers = Observers(
        scanner.while_running, read_loss_graph, lambda frames: setup.libraries.read(frames, namespace)
    )
    reassigned = _gpus_only(scanner.before(_assigned_in(cell))) if trial.explain else Census()
    recording = Recording(code, Budget(trial.steps_in_detail), [meter], gaps, observers if trial.explain else None)
    world.steps, world.work = recording.steps, Work(host_peak=world.host_bytes)
    recording.start()
    main = MainFunction(cell.python if cell.text.is_script else "", cell.text.file)
    main.watch()
    stopped = _execute(cell, namespace, trial)
    has_exited = cell.text.is_script and isinstance(stopped, SystemExit) and stopped.code in (None, 0)
    failed = None if isinstance(stopped, OutOfTime) or has_exited else stopped
    world.deadline = float("inf")
    with collector.collector_paused():
        _unwind_operators(stopped)
        recording.stop(failed)
        refusal = oom_errors.refusal_in(failed)
        if failed and not (refusal and refusal.device != "cpu") and not oom_errors.is_refused_flag(failed):
            return _obstacle(failed, "")
        census = Census()
        with gaps.guard("who holds the memory"):
            found = [*roots.of_error(stopped, None), *roots.variables(namespace)]
            if not stopped or has_exited:
                found += roots.of_finished([main.frame])
            if trial.explain:
                census = take_census(found, live_blocks(), 0, recording.steps.optimized)
        trace = dataclasses.replace(
            recording.trace(census.modules, census.storages), reassigned=reassigned, earlier=setup.earlier
        )
    if refusal and any(each.startswith("Guessed the largest") for each in world.notes):
        world.notes["Because of those guesses this is an upper bound, and the real run may need less"] = Counter()
    left = None
    if not stopped or has_exited:
        left = results.collect(namespace, roots.of_finished([main.frame]), at_start) if trial.is_numbered else None
        _check_what_was_left_out(trial)
    is_complete = world.is_complete and (failed is None or refusal is not None)
    return Result(
        trace,
        _gpus_only(census),
        _notices(),
        tuple(gaps),
        is_complete,
        faults=tuple(gaps.faults),
        values=_searched(trial, namespace),
        rows=_rows_in_one_batch(trial),
        results=left,
        work=world.work,
        finds_room=not trial.is_unlimited or _finds_room(setup),
        histories=tuple(gpu.history for gpu in world.gpus) if trial.values and not failed else (),
        fits_in={model.name: _fits_in(model) for model in trial.candidates},
        options=tuple(command_line.options.values()),
        **_course_taken(),
    )


def _fits_in(model: GpuModel) -> bool | None:
    room = model.room - int(model.capacity * SPARE)
    if not all(gpu.peak + world.growth_left_out <= room for gpu in world.gpus):
        return False
    if not all(fragmentation.finds_room(gpu, model.room) for gpu in world.gpus):
        return False
    return True if world.unchecked_need <= model.room else None


def _finds_room(setup: SimulationSetup) -> bool:
    return all(fragmentation.finds_room(gpu, model.room) for gpu, model in zip(world.gpus, setup.gpus, strict=True))


def _check_what_was_left_out(trial: Trial) -> None:
    if not trial.is_unlimited and any(gpu.peak + world.growth_left_out > gpu.room for gpu in world.gpus):
        world.assume(f"the {size(world.growth_left_out)} that the skipped rounds would have kept find room")
    sizes = set(world.sizes)
    try:
        loaders.check_unread_rows()
    except Exception as error:
        world.assume(f"the rows that a shuffled loader did not draw are like the others ({describe(error)})")
    world.sizes = sizes


def _course_taken() -> dict[str, Any]:
    return {
        "course": world.course,
        "is_timed_out": world.is_timed_out,
        "script": {question: bytes(answers) for question, answers in world.decisions.items()},
        "conditions": conditions.met,
        "guesses": tuple(place for place, are_floats in world.guesses.items() if world.floats_decide or not are_floats),
        "sizes": frozenset(world.sizes),
        "unforeseen": world.unforeseen,
        "assumptions": tuple(world.assumptions),
    }


def _searched(trial: Trial, namespace: dict[str, Any]) -> dict[str, object]:
    values = {name: world.pinned.get(name, pinning.value_of(name, namespace)) for name in trial.values}
    return {name: value if type(value) is int else None for name, value in values.items()}


def _rows_in_one_batch(trial: Trial) -> int | None:
    sizes = (rows for batch, rows in world.loaders if batch and rows and rows <= batch)
    return max(sizes, default=None) if trial.values else None


def _set_limits(setup: SimulationSetup, trial: Trial) -> None:
    world.models = setup.gpus
    for gpu, model in zip(world.gpus, setup.gpus, strict=True):
        gpu.room = NO_LIMIT if trial.is_unlimited else model.room - int(model.capacity * trial.spare)
    world.notes.clear()
    world.skipped_writes.clear()
    world.course, world.script, world.ignores_growth = trial.course, trial.script, trial.ignores_growth
    world.deadline = time.monotonic() + trial.seconds
    world.may_skip, world.most_operators = trial.course.may_skip, trial.most_operators
    world.most_bytes = _OVERFLOW * max(each.capacity for each in setup.gpus) if trial.is_unlimited else math.inf
    world.pinned = {name: value for name, value in trial.values.items() if value is not None}
    for seed in (random.seed, torch.manual_seed, getattr(sys.modules.get("numpy.random"), "seed", int)):
        seed(0)  # The same cell gets the same answer.


def _set_the_scene(setup: SimulationSetup, trial: Trial) -> tuple[dict[str, Any], dict[str, int]]:
    """The variables, and which objects some of them were before the trial's own cells."""
    if trial.is_numbered:
        results.watch()
    layout.copy_segments(setup.segments)
    namespace, blocks = transfer.unpack(setup.variables), defaultdict[str, list[torch.Tensor]](list)
    for name, *block in setup.bystanders:
        blocks[name].append(transfer.stand_in(*block))
    for name in list(blocks):
        _stand_in(namespace, name, blocks.pop(name))
    layout.adopt_workspaces()
    for gpu in world.gpus:
        gpu.reserved_at_start = gpu.reserved
    dtype, device, torch.backends.cudnn.benchmark = setup.defaults
    torch.set_default_dtype(getattr(torch, dtype))
    if device != "cpu":
        torch.set_default_device(device)
    vars(sys.modules["__main__"])["__getattr__"] = functools.partial(_variable, namespace)  # Pickle looks there.
    for path in world.pinned:
        pinning.pin(path, namespace)
    if any("get_ipython()" in cell.python for cell in setup.cells):
        shell.start(namespace)
    if trial.at_first_call:
        first_call.install(trial.at_first_call)
    own = max(1, len(trial.cells))
    _execute_all(setup.cells[:-own], namespace, trial)
    at_start = results.identities(namespace) if trial.is_numbered else {}
    _execute_all(setup.cells[-own:-1], namespace, trial)
    if setup.cells[-1].text.is_script:
        sys.argv += trial.arguments
        command_line.watch()
    if None in trial.values.values() and _assigned_in(setup.cells[-1]) & trial.values.keys():
        world.pinned.clear()  # The cell's own value comes before an earlier cell's.
    return namespace, at_start


def _execute_all(cells: Sequence[Cell], namespace: dict[str, Any], trial: Trial) -> None:
    for cell in cells:
        if error := _execute(cell, namespace, trial):
            raise error


def _variable(namespace: dict[str, Any], name: str) -> Any:
    if name not in namespace:
        raise AttributeError(name)
    return namespace[name]


def _stand_in(namespace: dict[str, Any], name: str, memory: list[torch.Tensor]) -> None:
    """A graph does not travel. Its memory stays for as long as one of the tensors that had it."""
    with tensors.undisturbed():
        leaves = Walk().run([roots.Root(name, namespace[name])], with_hooks=False).leaves if name in namespace else {}
        had_graphs = [leaf.value for group in leaves.values() for leaf in group if tensors.is_tensor(leaf.value)]
    for tensor in [each for each in had_graphs if transfer.GRAPH in vars(each)]:
        vars(tensor)[transfer.GRAPH].extend(memory)
    if not any(transfer.GRAPH in vars(each) for each in had_graphs):
        namespace.setdefault(f"what {name} holds now" if name in namespace else name, []).extend(memory)


def _assigned_in(cell: Cell) -> set[str]:
    return set(stored_names(ast.parse(cell.python)))


def _execute(cell: Cell, namespace: dict[str, Any], trial: Trial) -> BaseException | None:
    try:
        # A function's call has no lines of its own in the measured text.
        filename = cell.text.file if cell.text.first == 1 and FUNCTION not in cell.python else "<call>"
        started = eval(rewriting.compile_code(cell.python, filename, trial.values), namespace)
        if inspect.iscoroutine(started):
            asyncio.run(started)
    except BaseException as error:
        return error
    return None


def _unwind_operators(error: BaseException | None) -> None:
    """On a GPU an operator is C++, and lets go of its arguments when it fails. Here it has frames that keep them."""
    frames = [frame for each in call_stack.causes(error) for frame, _ in call_stack.frames_of(each)]
    for frame in frames:
        file = frame.f_code.co_filename
        if (user_code.is_own_file(file, "dryrun") or file.endswith(_IN_AN_OPERATOR)) and file != __file__:
            frame.clear()
            call_stack.read_locals(frame)


def _obstacle(error: BaseException, when: str) -> Result:
    frames = [
        (frame.f_code.co_filename, line, frame.f_globals.get("__name__", ""))
        for frame, line in call_stack.frames_of(error)
    ]
    users = [world.name_place(file, line) for file, line, _ in frames if user_code.is_user_file(file)]
    libraries = [name.partition(".")[0] for file, _, name in frames if not user_code.is_user_file(file)]
    library = next(
        (name for name in libraries[::-1] if name not in ("gpumagic", "torch", "__main__", "contextlib")), None
    )
    where = ", ".join(filter(None, [when, f"at {users[-1]}" if users else "", library and f"in `{library}`"]))
    cause = "it ran out of time" if isinstance(error, OutOfTime) else describe(error)
    hubs = [each for each in call_stack.causes(error) if type(each).__module__.startswith("huggingface_hub")]
    if hubs and hubs[-1] is not error:  # A library's own words for it are often about the connection.
        cause = f"{cause.rstrip('.')}. The hub says: {' '.join(str(hubs[-1]).split())[:400].rstrip('.')}"
    if world.held_back and isinstance(error, OSError | EOFError | KeyError):
        cause += f". It got no real answer to {list(world.held_back)[-1]}, since a simulation sends nothing"
    elif isinstance(error, PermissionError) or "permission denied" in " ".join(map(str, error.args)).lower():
        cause += ". A simulation may not change your files or reach other programs, so leave that line out of it"
    file, line, *_ = frames[-1] if frames else ("", 0)
    last_line = linecache.getline(file, line).strip() if file and user_code.is_user_file(file) else ""
    return Result(
        None,
        Census(),
        _notices(),
        obstacle=f"The simulation stopped {where}: {cause}".replace(" :", ":"),
        has_skipped=bool(world.skipped) and not isinstance(error, OutOfTime),
        faults=("".join([*traceback.format_tb(error.__traceback__), describe(error)]),),
        was_raised=isinstance(error, SystemExit) or last_line.startswith(("raise", "assert")),
        **_course_taken(),
    )


def _gpus_only(census: Census) -> Census:
    """The few real tensors in the child say nothing about the user's host memory."""
    storages = [each._replace(size=0) if each.device == "cpu" else each for each in census.storages]
    return dataclasses.replace(census, storages=storages)


def _notices() -> tuple[str, ...]:
    skipped = [
        f"{rounds:,} {what} at {place}" if place else f"{rounds:,} {what}"
        for (what, place), rounds in world.skipped.items()
    ]
    notes = [f"Skipped {listing(skipped, 6)}, which looked like those that were simulated."] if skipped else []
    if writes := [_first_of(list(each), place) for place, each in world.skipped_writes.items()]:
        notes.append(f"Skipped {listing(writes, 12)}.")
    if world.held_back:
        notes.append(f"Held back, although the cell saw them succeed: {listing(list(world.held_back), 8)}.")
    for what, places in world.notes.items():
        where = [f"{place} ({times:,} times)" if times > 1 else place for place, times in places.items() if place]
        notes.append(f"{what}: {listing(where, 12)}." if where else f"{what}.")
    return (
        *notes[:_MOST_NOTES],
        *([f"And {len(notes) - _MOST_NOTES:,} more of these."] if notes[_MOST_NOTES:] else []),
    )


def _first_of(writes: list[str], place: str) -> str:
    first, *others = writes
    return f"{first} and {len(others):,} more ({place})" if others else f"{first} ({place})"
