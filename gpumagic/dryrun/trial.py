"""Run one trial. It uses up the process."""

import dataclasses
import linecache
import math
import random
import sys
import time
import traceback
from collections import Counter
from typing import Any

import torch

from gpumagic.capture.budget import Budget
from gpumagic.capture.calls.main_function import MainFunction
from gpumagic.capture.calls.measured_code import MeasuredCode, read_file
from gpumagic.capture.gpu import oom_errors
from gpumagic.capture.recording import Observers, Recording
from gpumagic.dryrun import command_line, machine, notices, pinning, scene
from gpumagic.dryrun.flow import conditions, loaders
from gpumagic.dryrun.gpu import fragmentation
from gpumagic.dryrun.gpu.simulated_meter import SimulatedMeter, live_blocks
from gpumagic.dryrun.gpu_models import GpuModel
from gpumagic.dryrun.job import NO_LIMIT, SPARE, Result, SimulationSetup, Trial, Work
from gpumagic.dryrun.proof import results
from gpumagic.dryrun.world import OutOfTime, world
from gpumagic.internals import call_stack, collector, user_code
from gpumagic.record.census import Census
from gpumagic.record.gaps import describe
from gpumagic.record.trace import SourceFile
from gpumagic.record.units import size
from gpumagic.retention import roots
from gpumagic.retention.loss_graph import read_loss_graph
from gpumagic.retention.observers import VariableScanner
from gpumagic.retention.take_census import take_census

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
        namespace, at_start = scene.prepare(setup, trial)
    except (Exception, OutOfTime) as error:
        return _obstacle(error, "while bringing in what the cell needs")
    code = MeasuredCode(cell.text, 0, cell.number, lambda file: setup.sources.get(file) or read_file(file))
    scanner = VariableScanner(lambda: roots.variables(namespace))
    observers = Observers(
        scanner.while_running, read_loss_graph, lambda frames: setup.libraries.read(frames, namespace)
    )
    reassigned = _gpus_only(scanner.before(scene.assigned_in(cell))) if trial.explain else Census()
    recording = Recording(code, Budget(trial.steps_in_detail), [meter], gaps, observers if trial.explain else None)
    world.steps, world.work = recording.steps, Work(host_peak=world.host_bytes)
    recording.start()
    main = MainFunction(cell.python if cell.text.is_script else "", cell.text.file)
    main.watch()
    stopped = scene.execute(cell, namespace, trial)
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
    if refusal and any(note.startswith("Guessed the largest") for note in world.notes):
        world.notes["Because of those guesses this is an upper bound, and the real run may need less"] = Counter()
    left = None
    if not stopped or has_exited:
        left = results.collect(namespace, roots.of_finished([main.frame]), at_start) if trial.is_numbered else None
        _check_what_was_left_out(trial)
    is_complete = world.is_complete and (failed is None or refusal is not None)
    return Result(
        trace,
        _gpus_only(census),
        notices.collected(),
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
    world.most_bytes = _OVERFLOW * max(gpu.capacity for gpu in setup.gpus) if trial.is_unlimited else math.inf
    world.pinned = {name: value for name, value in trial.values.items() if value is not None}
    for seed in (random.seed, torch.manual_seed, getattr(sys.modules.get("numpy.random"), "seed", int)):
        seed(0)  # The same cell gets the same answer.


def _unwind_operators(error: BaseException | None) -> None:
    """On a GPU an operator is C++, and lets go of its arguments when it fails. Here it has frames that keep them."""
    frames = [frame for cause in call_stack.causes(error) for frame, _ in call_stack.frames_of(cause)]
    for frame in frames:
        file = frame.f_code.co_filename
        is_in_an_operator = user_code.is_own_file(file, "dryrun") or file.endswith(_IN_AN_OPERATOR)
        if is_in_an_operator and file not in (__file__, scene.__file__):
            frame.clear()
            call_stack.read_locals(frame)


def _obstacle(error: BaseException, when: str) -> Result:
    return Result(
        None,
        Census(),
        notices.collected(),
        obstacle=notices.why_it_stopped(error, when),
        has_skipped=bool(world.skipped) and not isinstance(error, OutOfTime),
        faults=("".join([*traceback.format_tb(error.__traceback__), describe(error)]),),
        was_raised=_is_on_purpose(error),
        **_course_taken(),
    )


def _is_on_purpose(error: BaseException) -> bool:
    frame, line = call_stack.frames_of(error)[-1]
    file = frame.f_code.co_filename
    is_refusal = user_code.is_user_file(file) and linecache.getline(file, line).strip().startswith(("raise", "assert"))
    return is_refusal or isinstance(error, SystemExit)


def _gpus_only(census: Census) -> Census:
    """The few real tensors in the child say nothing about the user's host memory."""
    storages = [storage._replace(size=0) if storage.device == "cpu" else storage for storage in census.storages]
    return dataclasses.replace(census, storages=storages)
