"""What the `Trainer` of transformers needs in a simulation."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpumagic.dryrun.flow.repeats import Repeats, shapes_of, trainable
from gpumagic.dryrun.world import world
from gpumagic.internals import user_code
from gpumagic.internals.on_import import wrap_on_import
from gpumagic.libraries.repeated_steps import answered_from_memory

_EPOCHS_TO_READ = 2


@dataclass
class _Run:
    repeats: Repeats = field(default_factory=lambda: Repeats("training steps"))
    batches: list[Any] = field(default_factory=list)
    """A step's batches are on the GPU together, though only two of them are simulated."""
    has_evaluated: bool = False


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


def prepare_simulation() -> None:
    wrap_on_import("transformers.trainer_pt_utils", "numpy_pad_and_concatenate", _without_contents)
    wrap_on_import("transformers.trainer", "Trainer.get_batch_samples", _without_repeats)
    wrap_on_import(
        "transformers.trainer",
        "Trainer.prediction_step",
        answered_from_memory("evaluation steps", lambda own: own.model, 1),
    )


def _without_repeats(get_batches: Callable[..., Any]) -> Callable[..., Any]:
    def call(trainer: Any, source: Iterator[Any], count: int, *args: Any, **kwargs: Any) -> Any:
        run, state = _runs.setdefault(trainer, _Run()), trainer.state
        run.repeats.finish()
        while batches := list(itertools.islice(source, count)):
            world.check_time()
            _leave_out_epochs(trainer, run)
            largest = max(batches, key=lambda batch: math.prod(shapes_of(batch).sizes))
            step, every = state.global_step + 1, _steps_between_evaluations(trainer)
            evaluates = bool(every) and step % every == 0 and step >= (trainer.args.eval_delay or 0)
            is_last = step >= state.max_steps or trainer.accelerator.gradient_state.end_of_dataloader
            key = (evaluates, trainable(trainer.model) if _has_own_callbacks(trainer) else None)
            if not run.repeats.can_skip(key, shapes_of(largest), is_last or len(batches) < count):
                run.has_evaluated |= evaluates
                # The second is the first to meet gradients. Older versions count the batches to know when to step.
                is_shortened = world.may_skip and len(batches) > 2 and hasattr(trainer, "_run_epoch")
                run.batches, batches = (batches, [batches[0], largest]) if is_shortened else ([], batches)
                break
            state.global_step += 1
        if batches and world.decide("end the training", world.is_enough()):
            world.is_complete, trainer.control.should_training_stop = False, True
        return get_batches(trainer, iter(batches), count, *args, **kwargs)

    return call


def _steps_between_evaluations(trainer: Any) -> int:
    return int(trainer.state.eval_steps or 0) if trainer.args.eval_strategy == "steps" else 0


def _has_own_callbacks(trainer: Any) -> bool:
    """Those may thaw weights at any step."""
    methods = (member for callback in trainer.callback_handler.callbacks for member in vars(type(callback)).values())
    return any(user_code.is_user_file(method.__code__.co_filename) for method in methods if hasattr(method, "__code__"))


def _leave_out_epochs(trainer: Any, run: _Run) -> None:
    """Later epochs have the same rows."""
    state, every = trainer.state, _steps_between_evaluations(trainer)
    has_read_enough = (state.epoch or 0) >= _EPOCHS_TO_READ - 0.01
    if not (world.may_skip and has_read_enough and run.repeats.has_skipped) or _has_own_callbacks(trainer):
        return
    is_due = every and not run.has_evaluated
    goal = min(state.max_steps, (state.global_step // every + 1) * every if is_due else state.max_steps) - 1
    if goal > state.global_step:
        world.skip("training steps", goal - state.global_step, goal - state.global_step)
        state.global_step = goal


def _without_contents(join: Callable[..., Any]) -> Callable[..., Any]:
    """Simulated logits take no memory on the host, until NumPy joins them."""

    def call(first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
        if not first.ndim == second.ndim > 1 or any(first.strides[:-1]) or any(second.strides[:-1]):
            return join(first, second, *args, **kwargs)
        import numpy

        shape = (len(first) + len(second), *map(max, first.shape[1:], second.shape[1:]))
        return numpy.broadcast_to(numpy.resize(second[(0,) * (second.ndim - 1)], shape[-1]), shape)

    return call
