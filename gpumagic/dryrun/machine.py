"""Turn this process into the simulated machine, for good."""

import linecache
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import PureWindowsPath
from typing import Any

import torch

from gpumagic.dryrun import (
    checkpoints,
    cuda_api,
    inference,
    kernels,
    loops,
    parallel,
    placement,
    recurrent,
)
from gpumagic.dryrun.allocator import Allocator
from gpumagic.dryrun.job import Setting
from gpumagic.dryrun.operators import Mode
from gpumagic.dryrun.simulated_meter import SimulatedMeter
from gpumagic.dryrun.tensor import Simulated
from gpumagic.dryrun.world import world
from gpumagic.internals.patches import replace
from gpumagic.record.gaps import Gaps
from gpumagic.record.trace import SourceFile


def show_sources(setting: Setting) -> None:
    """For tracebacks and notes."""
    sources = setting.sources | {
        cell.text.file: SourceFile(cell.number, cell.text.lines) for cell in setting.cells if cell.text.first == 1
    }
    for file, source in sources.items():
        linecache.cache[file] = (0, None, [f"{line}\n" for line in source.lines], file)

    def name_place(file: str, line: int) -> str:
        number = sources[file].cell if file in sources else None
        where = f" of {PureWindowsPath(file).name}" if number is None else f" of cell {number}"
        return f"line {line}{'' if file == setting.cells[-1].text.file else where}"

    world.name_place = name_place


def import_from(files: Mapping[str, Sequence[str]]) -> None:
    """Import these modules from other text than their files have."""
    read = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        lines = files.get(loader.path)
        return (
            read(loader, name) if lines is None else compile("\n".join(lines), loader.path, "exec", dont_inherit=True)
        )

    replace(SourceFileLoader, get_code=get_code)


def install(setting: Setting) -> SimulatedMeter:
    meter = SimulatedMeter(Gaps())
    world.models = setting.cards
    world.cards = [Allocator(index, card.capacity - setting.context) for index, card in enumerate(setting.cards)]
    mode = Mode()

    def run_in_mode(function: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return function(*args, **kwargs)

    def ignore_compile(model: Any = None, **_: Any) -> Any:
        world.note("Ran without `torch.compile`, which usually saves some memory")
        return (lambda function: function) if model is None else model

    Simulated.run_in_mode = staticmethod(run_in_mode)
    cuda_api.install(meter.before_reset)
    for part in (placement, checkpoints, kernels, inference, recurrent, parallel, loops):
        part.install()
    setting.libraries.prepare()
    replace(torch, compile=ignore_compile)
    torch.distributions.Distribution.set_default_validate_args(False)
    mode.__enter__()
    return meter
