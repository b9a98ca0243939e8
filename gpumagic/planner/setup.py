"""What a simulation starts from: the GPUs, the cells, and the variables that those need."""

import ast
import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from gpumagic.capture.gpu import nvml
from gpumagic.diagnose import earlier_cells
from gpumagic.dryrun.gpu_models import GpuModel, parse_gpus, parse_size
from gpumagic.dryrun.job import FUNCTION, Cell, Segment, SimulationSetup
from gpumagic.dryrun.sending.transfer import Parcel
from gpumagic.fixes.patching import IMPORTED
from gpumagic.internals import cuda, dispatch
from gpumagic.libraries import known
from gpumagic.planner import replay
from gpumagic.record.census import owners
from gpumagic.record.gaps import Gaps
from gpumagic.record.names import reads
from gpumagic.record.report import CellText
from gpumagic.record.trace import SourceFile
from gpumagic.record.units import size
from gpumagic.retention.object_layout import is_users_module
from gpumagic.retention.take_census import take_census
from gpumagic.workspace import Workspace

SCRIPT_VALUE = "__searched__"


class UnsendableError(ValueError):
    """The cell needs a variable that cannot be copied to the simulation."""


def setup_for_function(
    function: Callable[..., object], arguments: str, on: str | None, context: int | str | None
) -> SimulationSetup:
    if not callable(function):
        raise TypeError(f"Pass a function that does the work, not {type(function).__name__}.")
    workspace, code = Workspace.of_caller(), getattr(inspect.unwrap(function), "__code__", None)
    text, number = CellText("<call>", 2, ()), None
    if code is not None:
        source = workspace.read(code.co_filename)
        last = max((line for _, _, line in code.co_lines() if line), default=code.co_firstlineno)
        text = CellText(code.co_filename, code.co_firstlineno, tuple(source.lines[code.co_firstlineno - 1 : last]))
        number = source.cell
    return make_setup(workspace, [Cell(text, f"{FUNCTION}({arguments})", number)], on, context, {FUNCTION: function})


def cell_of(workspace: Workspace, text: CellText, number: int | None) -> Cell:
    """A cell magic that only times the cell is left out, so that the lines keep their numbers."""
    lines = ["" if line.startswith("%%time") else line for line in text.lines]
    source = "\n".join(lines)
    return Cell(
        text, "\n" * (len(source) - len(source.lstrip("\n"))) + workspace.as_python(source.lstrip("\n")), number
    )


def make_setup(
    workspace: Workspace,
    cells: Sequence[Cell],
    on: str | None,
    context: int | str | None,
    extra: Mapping[str, Any] | None = None,
    variable: str | None = None,
) -> SimulationSetup:
    """`variable` is the one that a search will change."""
    gpus = parse_gpus(on) if on is not None else _own_gpus()
    reserve = None if context is None else _context(context)
    if context is None and not on:
        reserve = _own_context()
    if reserve is not None:
        gpus = tuple(dataclasses.replace(gpu, context=reserve) for gpu in gpus)
    if too_small := [gpu for gpu in gpus if gpu.room <= 0]:
        raise ValueError(
            f"The CUDA context ({size(too_small[0].context)}) would fill a GPU of "
            f"{size(too_small[0].capacity)}. Lower "
            "it with `--context`, or name other GPUs with `--on`."
        )
    variables = {root.path: root.value for root in workspace.variables()} | dict(extra or {})
    own = [cell for cell in cells if not cell.text.file.endswith(replay.REPLAYED)]
    cells, parcel = _packed(workspace, own, variables, variable, ())
    if trainers := [name for name in parcel.unsent if known.is_made_again(variables[name])]:
        cells, parcel = _packed(workspace, own, variables, variable, trainers)
    if needed := [name for name in parcel.unsent if _is_read_first(name, cells)]:
        name = "the function, or something that it uses," if needed[0] == FUNCTION else f"`{needed[0]}`"
        raise UnsendableError(
            f"Cannot send {name} to the simulation ({parcel.unsent[needed[0]]}). Create it inside the simulated code "
            "instead."
        )
    sources = {file: workspace.read(file) for file in parcel.files}
    sources |= {cell.text.file: SourceFile(cell.number, cell.text.lines) for cell in cells if cell not in own}
    return SimulationSetup(
        gpus=gpus,
        cells=tuple(cells),
        variables=parcel.data,
        sources=sources,
        libraries=known.for_simulations(),
        bystanders=_bystanders(workspace, parcel, len(gpus)),
        segments=_own_segments() if on is None else (),
        imports=_libraries(workspace, parcel),
        earlier=tuple(workspace.earlier_cells()),
        arrays=parcel.arrays,
        defaults=(*dispatch.defaults(), bool(torch.backends.cudnn.benchmark)),
    )


def _libraries(workspace: Workspace, parcel: Parcel) -> tuple[str, ...]:
    """Those that the variables need, and other imports from the same packages, which may have patched them."""
    nodes = [
        node
        for statement in earlier_cells.statements_of(workspace.earlier_cells())
        for node in ast.walk(statement.node)
    ]
    imported = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    packages = {name.partition(".")[0] for name in parcel.modules}
    names = [*(name for name in imported if name.partition(".")[0] in packages), *sorted(parcel.modules - {"__main__"})]
    return tuple(
        name for name in dict.fromkeys(names) if name in sys.modules and not is_users_module(sys.modules[name])
    )


def _packed(
    workspace: Workspace,
    cells: Sequence[Cell],
    variables: Mapping[str, Any],
    variable: str | None,
    unsent: Collection[str],
) -> tuple[list[Cell], Parcel]:
    """The cells after those that are replayed for them, and the variables that all of those mention."""
    if FUNCTION not in variables:
        again = replay.to_replay(workspace, [cell.text for cell in cells], variable, unsent)
    else:
        again = {}
    cells = [*(cell_of(workspace, text, number) for number, text in again.items()), *cells]
    # Names inside magics' lines count too, and those are strings by now.
    words = dict.fromkeys(word for cell in cells for word in re.findall(r"[^\W\d]\w*", cell.python))
    words |= dict.fromkeys(IMPORTED)  # A fix may use these.
    return cells, Parcel(variables, words, workspace.namespace, known.reduce)


def _context(given: int | str) -> int:
    found = parse_size(given) if isinstance(given, str) else given
    if type(found) is not int or found < 0:
        raise ValueError(f"The context should be a size such as 300MiB, not {given!r}.")
    return found


def _own_context() -> int | None:
    """What CUDA takes on this machine, once it has started."""
    gpus = (nvml.describe(index, Gaps()) for index in filter(cuda.has_context, range(cuda.gpu_count())))
    return max((gpu.context for gpu in gpus if gpu and gpu.context), default=None)


def _own_segments() -> tuple[Segment, ...]:
    large = (
        segment
        for segment in cuda.segments()
        if segment["segment_type"] == "large" and not segment.get("is_expandable")
    )
    return tuple(
        (
            segment["device"],
            tuple((b["address"] if b["state"] == "active_allocated" else None, b["size"]) for b in segment["blocks"]),
        )
        for segment in large
    )


def _own_gpus() -> tuple[GpuModel, ...]:
    if not torch.cuda.is_available():
        raise ValueError("This machine has no GPU to go by. Name one with `--on`, as in `--on T4`.")
    return tuple(map(_own_gpu, range(torch.cuda.device_count())))


def _own_gpu(index: int) -> GpuModel:
    found, now = torch.cuda.get_device_properties(index), nvml.describe(index, Gaps())
    taken = (now and now.other_processes) or 0
    name = f"{found.name} (less {size(taken)} that other processes hold)" if taken else found.name
    gpu = GpuModel(name, found.total_memory - taken, (found.major, found.minor))
    with contextlib.suppress(ValueError):  # It is not one of the known ones.
        return dataclasses.replace(gpu, context=parse_gpus(found.name)[0].context)
    return gpu


def _is_read_first(name: str, cells: Sequence[Cell]) -> bool:
    return name in reads(ast.parse("\n".join(cell.python for cell in cells)))


def _bystanders(workspace: Workspace, parcel: Parcel, gpus: int) -> tuple[tuple[str, int, int, int], ...]:
    """What is on a real GPU and did not travel still takes up room there."""
    if not cuda.gpu_count():
        return ()
    census, found = take_census(workspace.roots(), cuda.live_blocks()), []
    for number, (holding, _) in owners(census).items():
        storage = census.storages[number]
        if storage.device.startswith("cuda") and storage.identity not in parcel.places and storage.role != "other":
            name = holding.root if holding.root.isidentifier() else f"what {holding.root} holds now"
            found.append((name, int(storage.device[5:]), storage.address, storage.size))
    return tuple((name, gpu, address, count) for name, gpu, address, count in found if gpu < gpus)


def setup_for_script(
    text: CellText, argv: Sequence[str], package: str | None, on: str | None, context: str | None, ranks: int
) -> SimulationSetup:
    """`{}` in an argument stands for the variable `SCRIPT_VALUE`."""
    source = "\n".join(text.lines) + "\n"
    try:
        compile(source, text.file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ValueError(f"Line {error.lineno} of {text.file} is not valid Python: {error.msg}.") from None
    names = {"__name__": "__main__", "__file__": text.file, "__package__": package, "__doc__": None}
    value = f"str(globals().get({SCRIPT_VALUE!r}, '{{}}'))"
    opening = f"globals().update({names!r})\n"
    opening += f"__import__('sys').argv = [word.replace('{{}}', {value}) for word in {list(argv)!r}]"
    setup = make_setup(Workspace({}), [Cell(CellText("<start>", 1, ()), opening), Cell(text, source)], on, context)
    if not ranks:
        return setup
    if len(setup.gpus) not in (1, ranks) or len({gpu.name for gpu in setup.gpus}) > 1:
        raise ValueError(f"Each of the {ranks:,} ranks gets one GPU of the same kind. Name that, as in `--on T4`.")
    return dataclasses.replace(setup, gpus=setup.gpus[:1], ranks=ranks)
