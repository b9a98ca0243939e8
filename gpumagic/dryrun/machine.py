"""Turn this process into the simulated machine, for good."""

import functools
import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import PureWindowsPath
from typing import Any

import torch

from gpumagic.dryrun.compute import inference, kernels, recurrent
from gpumagic.dryrun.compute.operators import Mode
from gpumagic.dryrun.files import checkpoints
from gpumagic.dryrun.flow import loaders, loops, rewriting
from gpumagic.dryrun.gpu import cuda_api, parallel, parameters, placement, ranks
from gpumagic.dryrun.gpu.allocator import Allocator
from gpumagic.dryrun.gpu.simulated_meter import SimulatedMeter
from gpumagic.dryrun.gpu.tensor import Simulated
from gpumagic.dryrun.job import SimulationSetup
from gpumagic.dryrun.outside import web
from gpumagic.dryrun.world import world
from gpumagic.internals import user_code
from gpumagic.internals.on_import import wrap_on_import
from gpumagic.internals.patches import replace
from gpumagic.record.gaps import Gaps
from gpumagic.record.trace import SourceFile

_PARTS = (placement, parameters, checkpoints, kernels, inference, recurrent, parallel, loaders, loops, rewriting)


def show_sources(setup: SimulationSetup) -> None:
    """For tracebacks and notes."""
    sources = setup.sources | {
        cell.text.file: SourceFile(cell.number, cell.text.lines) for cell in setup.cells if cell.text.first == 1
    }
    for file, source in sources.items():
        linecache.cache[file] = (0, None, [f"{line}\n" for line in source.lines], file)

    def name_place(file: str, line: int) -> str:
        number = sources[file].cell if file in sources else None
        where = f" of {PureWindowsPath(file).name}" if number is None else f" of cell {number}"
        return f"line {line}{'' if file == setup.cells[-1].text.file else where}"

    world.name_place = name_place


def import_from(files: Mapping[str, Sequence[str]]) -> None:
    """Rewrite the loops in the user's modules, and import these ones from other text than their files have."""
    read = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        lines = files.get(loader.path)
        if lines is None and not user_code.is_user_file(loader.path):
            return read(loader, name)
        source = (loader.get_source(name) or "") if lines is None else "\n".join(lines)
        web.program_text.append(source.encode(errors="replace"))
        return rewriting.compile_code(source, loader.path)

    replace(SourceFileLoader, get_code=get_code)


def _call_without_drawing(_writer: Any, model: Any, input_to_model: Any = None, *_: Any, **__: Any) -> None:
    """Tracing would leave weak references on the weights, and those could then not be moved."""
    if isinstance(input_to_model, tuple | list):
        model(*input_to_model)
    else:
        model(input_to_model)


def install(setup: SimulationSetup) -> SimulatedMeter:
    meter = SimulatedMeter(Gaps())
    world.models = setup.gpus
    world.gpus = [Allocator(index, gpu.room) for index, gpu in enumerate(setup.gpus)]
    mode = Mode()

    def run_in_mode(function: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return function(*args, **kwargs)

    def ignore_compile(model: Any = None, **_: Any) -> Any:
        if user_code.is_user_file(sys._getframe(1).f_code.co_filename) or isinstance(model, torch.nn.Module):
            world.note("Ran without `torch.compile`, which usually saves some memory")
        return (lambda function: function) if model is None else model

    Simulated.run_in_mode = staticmethod(run_in_mode)
    cuda_api.install(meter.before_reset)
    for part in _PARTS:
        part.install()
    ranks.install(setup.ranks)
    setup.libraries.prepare()
    texts = [*(cell.python for cell in setup.cells), *("\n".join(source.lines) for source in setup.sources.values())]
    web.program_text += [setup.variables, *(text.encode(errors="replace") for text in texts)]
    replace(torch, compile=ignore_compile)
    wrap_on_import("torch.jit", "trace", lambda trace: functools.partial(trace, check_trace=False))  # It reads values.
    wrap_on_import("torch.utils.tensorboard.writer", "SummaryWriter.add_graph", lambda _: _call_without_drawing)
    torch.distributions.Distribution.set_default_validate_args(False)
    mode.__enter__()
    return meter
