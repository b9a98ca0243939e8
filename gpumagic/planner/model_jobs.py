"""Simulate the usual jobs for a language model, from its name alone."""

import dataclasses
import importlib.util
import os
from collections.abc import Iterator

from gpumagic.display.model_table import Job, ModelFit
from gpumagic.dryrun.job import SPARE, Cell, Trial
from gpumagic.libraries import language_model_jobs
from gpumagic.planner.setup import make_setup
from gpumagic.planner.simulation import simulator
from gpumagic.record.report import CellText
from gpumagic.record.units import listing, size
from gpumagic.workspace import Workspace

DEFAULT_TOKENS = 1024
_JOBS = [Job(task, bits) for task in ("inference", "LoRA") for bits in (16, 8, 4)]
_JOBS += [Job("full training", 16), Job("full training", 8)]
_RECIPES = (
    "Inference reads all the tokens at once, and keeps their key-value cache. Training uses gradient checkpointing and "
    f"fused AdamW. LoRA has rank {language_model_jobs.RANK} on every linear layer, and in 4 bits it is QLoRA with NF4.",
    "Quantised weights cannot be trained themselves. So full training has 16-bit weights, and its 8 bits are those of "
    "the optimizer's state. Mixed precision with float32 weights needs about twice as much.",
)
_LOADED_ONCE = ("transformers.models.auto.modeling_auto", "transformers.modeling_utils", "peft", "bitsandbytes")


def fit_model(name: str, on: str | None, context: str | None, tokens: int, seconds: float) -> Iterator[ModelFit]:
    """The table comes again whenever it has a new row."""
    if missing := _missing("transformers", "accelerate"):
        raise ValueError(missing)
    name = os.path.expanduser(name)
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise ValueError(
            f"There is no folder {name}. Give the folder that has the model's config.json, or its name on the hub."
        )
    setup = make_setup(Workspace({}), [_cell("pass")], on, context)
    if on is not None and len(setup.gpus) > 1:
        raise ValueError("This table is for one GPU. For several, use `%%gpufit` on a cell that spreads the model.")
    setup = dataclasses.replace(setup, gpus=setup.gpus[:1], imports=_LOADED_ONCE, bystanders=(), segments=())
    gpu = setup.gpus[0]
    room = gpu.room - int(gpu.capacity * SPARE)
    basis = f"There is room for {size(room)}, after {size(gpu.context)} for the CUDA context and a small margin."
    fit = ModelFit(name, gpu.name, room, tokens, tuple(_JOBS), (basis, *_RECIPES))
    with simulator(setup, True) as (running, _):
        for at, job in enumerate(_JOBS):
            obstacle = _missing(*(["peft"] if job.task == "LoRA" else []), *(["bitsandbytes"] if job.bits < 16 else []))
            if not obstacle:
                code = (
                    f"from {language_model_jobs.__name__} import run\npeak, "
                    f"largest = run{name, job.task, job.bits, tokens}"
                )
                cells, values = (_cell(code), _cell("pass")), dict.fromkeys(["peak", "largest"])
                result = running.run(Trial(seconds, values=values, spare=SPARE, explain=False, cells=cells))
                job = dataclasses.replace(job, **result.values)  # type: ignore[arg-type]
                obstacle = result.obstacle and f"{(result.obstacle.partition(': ')[2] or result.obstacle).rstrip('.')}."
                if obstacle and at == 0:
                    raise ValueError(f"`{name}` could not be simulated. {obstacle}")
            jobs = (*fit.jobs[:at], dataclasses.replace(job, obstacle=obstacle), *fit.jobs[at + 1 :])
            fit = dataclasses.replace(fit, jobs=jobs)
            yield fit


def _cell(code: str) -> Cell:
    return Cell(CellText("<model>", 1, tuple(code.split("\n"))), code)


def _missing(*libraries: str) -> str | None:
    absent = [library for library in libraries if importlib.util.find_spec(library) is None]
    return f"This needs {listing(absent)}. Run `%pip install {' '.join(absent)}`." if absent else None
