"""Choose the statements of earlier cells that a simulation must run again, because their results would differ."""

import ast
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from gpumagic.diagnose import earlier_cells
from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.internals import modules
from gpumagic.libraries import known
from gpumagic.record.cell_syntax import parse
from gpumagic.record.census import root_of
from gpumagic.record.names import binds, reads
from gpumagic.record.report import CellText
from gpumagic.record.units import listing
from gpumagic.workspace import Workspace

REPLAYED = "-replayed>"
_ASKS_FOR_GPUS = ("is_available", "current_accelerator", "device_count")


def to_replay(
    workspace: Workspace, cells: Sequence[CellText], variable: str | None, unsent: Collection[str]
) -> dict[int, CellText]:
    """By cell number. Each has only the lines that follow from `variable`, from the lack of a GPU here, or
    from making the `unsent` variables again."""
    models = {root.path for root in workspace.variables() if modules.is_module(root.value)}
    needed = earlier_cells.needed_by(earlier_cells.statements_of(workspace.earlier_cells()), _read_by(cells), models)

    def is_changed(statement: Statement) -> bool:
        names = binds(statement.node) | reads(statement.node)
        is_unsent = not binds(statement.node).isdisjoint(unsent)
        return (
            is_unsent
            or root_of(variable or "") in names
            or (_chooses_device(workspace, statement) and not torch.cuda.is_available())
        )

    lines: defaultdict[int, list[str]] = defaultdict(list)
    for statement in earlier_cells.following_from(needed, is_changed):
        own, code = lines[statement.source.cell or 0], earlier_cells.code_of(statement).split("\n")
        own += [""] * (statement.last_line - len(code) - len(own)) + code
    return {number: CellText(f"<ipython-input-{number}{REPLAYED}", 1, tuple(own)) for number, own in lines.items()}


def _read_by(cells: Sequence[CellText]) -> set[str]:
    """A magic's line counts with all its words."""
    lines = [line for cell in cells for line in cell.lines]
    words = {word for line in lines if line.lstrip()[:1] == "%" for word in line.replace(".", " ").split()}
    return reads(parse(lines)[1]) | words


def _chooses_device(workspace: Workspace, statement: Statement) -> bool:
    nodes = list(ast.walk(statement.node))
    if calls_in(statement.node, *_ASKS_FOR_GPUS) or any(getattr(node, "arg", "") == "device_map" for node in nodes):
        return True
    if not isinstance(statement.node, ast.Assign):
        return False
    is_fixed = not any(isinstance(node, ast.Call) and not node.args for node in nodes)
    values = [workspace.namespace.get(name) for name in binds(statement.node)]
    devices = [str(value) for value in values if type(value) in (str, torch.device)]
    return any(map(known.chooses_device, values)) or (
        not is_fixed and any(device.startswith(("cpu", "mps")) for device in devices)
    )


def in_words(cells: Sequence[CellText]) -> list[str]:
    """One notice, or none."""
    replayed = [text for text in cells if text.file.endswith(REPLAYED)]
    codes = [
        ast.get_source_segment(text, node) or ""
        for cell in replayed
        for text, tree in [parse(cell.lines)]
        for node in tree.body
    ]
    shown = [
        f"`{code if len(code) <= 60 and code.isprintable() else code.splitlines()[0][:50] + ' …'}`"
        for code in codes
        if code != "pass"
    ]
    numbers = [text.file.split("-")[2] for text in replayed]
    where = f"{'cells' if len(numbers) > 1 else 'cell'} {listing(numbers, 8)}"
    return [f"The simulation first repeated these statements of {where}: {listing(shown, 8)}."] if shown else []
