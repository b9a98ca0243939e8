"""Bring the user's variables into a trial, and run its cells."""

import ast
import asyncio
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from gpumagic.dryrun import command_line, first_call, pinning, shell
from gpumagic.dryrun.flow import rewriting
from gpumagic.dryrun.gpu import layout
from gpumagic.dryrun.job import FUNCTION, Cell, SimulationSetup, Trial
from gpumagic.dryrun.proof import results
from gpumagic.dryrun.sending import transfer
from gpumagic.dryrun.world import world
from gpumagic.internals import tensors
from gpumagic.record.names import stored_names
from gpumagic.retention import roots
from gpumagic.retention.walk import Walk


def prepare(setup: SimulationSetup, trial: Trial) -> tuple[dict[str, Any], dict[str, int]]:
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
    if None in trial.values.values() and assigned_in(setup.cells[-1]) & trial.values.keys():
        world.pinned.clear()  # The cell's own value comes before an earlier cell's.
    return namespace, at_start


def _execute_all(cells: Sequence[Cell], namespace: dict[str, Any], trial: Trial) -> None:
    for cell in cells:
        if error := execute(cell, namespace, trial):
            raise error


def _variable(namespace: dict[str, Any], name: str) -> Any:
    if name not in namespace:
        raise AttributeError(name)
    return namespace[name]


def _stand_in(namespace: dict[str, Any], name: str, memory: list[torch.Tensor]) -> None:
    """A graph does not travel. Its memory stays for as long as one of the tensors that had it."""
    with tensors.undisturbed():
        leaves = Walk().run([roots.Root(name, namespace[name])], with_hooks=False).leaves if name in namespace else {}
        held = [leaf.value for group in leaves.values() for leaf in group if tensors.is_tensor(leaf.value)]
    graphs = [vars(tensor)[transfer.GRAPH] for tensor in held if transfer.GRAPH in vars(tensor)]
    for graph in graphs:
        graph.extend(memory)
    if not graphs:
        namespace.setdefault(f"what {name} holds now" if name in namespace else name, []).extend(memory)


def assigned_in(cell: Cell) -> set[str]:
    return set(stored_names(ast.parse(cell.python)))


def execute(cell: Cell, namespace: dict[str, Any], trial: Trial) -> BaseException | None:
    try:
        # A function's call has no lines of its own in the measured text.
        filename = cell.text.file if cell.text.first == 1 and FUNCTION not in cell.python else "<call>"
        started = eval(rewriting.compile_code(cell.python, filename, trial.values), namespace)
        if inspect.iscoroutine(started):
            asyncio.run(started)
    except BaseException as error:
        return error
    return None
