"""The last measured cell that ran each model: its activations, and what it would need after a toggle."""

import ast
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property

from torch import nn

from gpumagic.api.report import Report
from gpumagic.control.module_tree import descendants, paths_in
from gpumagic.control.paths import model_at
from gpumagic.diagnose.module_loads import activations_by_module
from gpumagic.display import training_table
from gpumagic.display.message import Message
from gpumagic.fixes import patching
from gpumagic.internals import modules
from gpumagic.record.cell_syntax import parse
from gpumagic.record.census import root_of
from gpumagic.record.names import reads, stored_names
from gpumagic.record.report import HOST, CellText, Weight
from gpumagic.record.trace import NO_MODULE, Trace
from gpumagic.record.units import assuming, signed, size, sizes_apart
from gpumagic.record.weight_paths import prefixes
from gpumagic.workspace import Workspace

_KEPT = 4


class ModelRun:
    """It refers to the models weakly."""

    def __init__(
        self, report: Report, trace: Trace, models: Mapping[str, nn.Module], workspace: Callable[[], Workspace]
    ) -> None:
        self._report, self._trace, self._workspace = report, trace, workspace
        self._models = {path: weakref.ref(model) for path, model in models.items()}
        self._flags = {path: [weight.requires_grad for weight in model.parameters()] for path, model in models.items()}
        number = source.cell if (source := trace.sources.get(trace.cell.file)) else None
        self.name = f"cell {number}" if number else "the last measured cell"
        self.can_simulate = any(name != HOST and not figures.is_idle for name, figures in trace.devices.items())

    def live_models(self) -> dict[str, nn.Module]:
        return {path: model for path, reference in self._models.items() if (model := reference()) is not None}

    @cached_property
    def _by_path(self) -> dict[str, int]:
        return activations_by_module(self._trace)

    def activations(self) -> dict[int, int]:
        """Each module's own, by its id."""
        found = (pair for root, model in self.live_models().items() for pair in paths_in(model, root))
        return {id(module): self._by_path[path] for path, module in found if path in self._by_path}

    def outcome(self, part: object) -> str:
        """Of a module or a parameter."""
        if (path := self._paths.get(id(part))) is None:
            return ""
        return training_table.in_brief(self._weights_under.get(path, []))

    @cached_property
    def _paths(self) -> dict[int, str]:
        found = [pair for root, model in self.live_models().items() for pair in paths_in(model, root)]
        found += [
            (path + step, weight) for path, module in found for step, weight in modules.members(module, "_parameters")
        ]
        return {id(part): path for path, part in found[::-1]}

    @cached_property
    def _weights_under(self) -> dict[str, list[Weight]]:
        found: dict[str, list[Weight]] = {}
        for weight in self._report.training:
            for prefix in prefixes(weight.path):
                found.setdefault(prefix, []).append(weight)
        return found

    def simulate(self) -> Message:
        """Once with the flags that it ran with and once with the present ones, so that only the toggles differ."""
        from gpumagic.api.measuring import release_earlier_failure
        from gpumagic.dryrun.job import Cell, Trial
        from gpumagic.planner import simulation
        from gpumagic.planner.setup import cell_of, make_setup

        workspace, report, text = self._workspace(), self._report, self._trace.cell
        if rebuilt := set(map(root_of, self._models)).intersection(_made_in(text)):
            words = f"That cell makes a new `{min(rebuilt)}`, so a toggle here would not reach it."
            return Message(words, ("Put the lines that reproduce the state after the line that builds the model.",))
        notes = release_earlier_failure(workspace)
        lines = (patching.patched(text, [], workspace.read) or patching.Patched(text.lines)).lines
        cell = cell_of(workspace, CellText("<ipython-input-0-toggled>", 1, lines), None)
        old_flags = "\n".join(
            f"[setattr(each, 'requires_grad', flag) for each, flag in zip({path}.parameters(), {self._flags[path]})]"
            for path, model in self.live_models().items()
            if model_at(path, workspace.namespace) is model
        )
        mention = Cell(
            CellText("<models>", 1, ()), f"{[root_of(path) for path in self._models]}"
        )  # So that they travel.
        on, context = report._machine or (None, None)
        setup = make_setup(workspace, [*report._cells[:-1], mention, cell], on, context)
        with simulation.simulator(setup, True) as (running, _):
            versions = ((Cell(mention.text, old_flags), cell), (cell,))
            results = [running.explore(Trial(simulation.DEFAULT_SECONDS, cells=version)) for version in versions]
        before, after = (Report._of(simulation.record_of(setup, result)) for result in results)
        opening = f"Simulated {self.name} on {simulation.gpus_in_words(setup)}."
        if len(setup.gpus) > 1 and after.devices:
            fullest = max(after.devices, key=lambda name: after.devices[name].peak or 0)
            opening += f" The figures are those of the fullest, {fullest}."
        return Message(f"{opening} {_verdict(before, after)}", (*notes, *after._record.gaps))


def _made_in(text: CellText) -> set[str]:
    """`model = model.to(device)` only passes the model on."""
    statements = (node for node in ast.walk(parse(text.lines)[1]) if isinstance(node, ast.Assign | ast.AnnAssign))
    return {name for node in statements for name in set(stored_names(node)) - reads(node)}


def _verdict(before: Report, after: Report) -> str:
    old, new = (max((device.peak or 0 for device in report.devices.values()), default=0) for report in (before, after))
    if after._record.assumptions:
        return f"It is not known whether it fits now. The peak is {size(new)}. {assuming(after._record.assumptions)}."
    if after.fits is None:
        return "It is not known whether it fits now, because the simulation did not reach the end."
    if after.fits and before.fits:
        was, now = sizes_apart(old, new)
        if old != new:
            return f"It fits, and the peak goes from {was} to {now} ({signed(new - old)})."
        return f"It fits, and the peak stays at {now}."
    earlier = {True: f"its peak was {size(old)}", False: "it ran out of memory", None: "its peak is not known"}
    present = f"Now it fits, with a peak of {size(new)}" if after.fits else "Now it does not fit"
    return f"{present}. In the state that it ran in, {earlier[before.fits]}."


class ModelRuns:
    def __init__(self, workspace: Callable[[], Workspace]) -> None:
        self._workspace, self._runs = workspace, deque[ModelRun](maxlen=_KEPT)

    def note(self, report: Report) -> None:
        if (trace := report._trace) is None or not trace.activity.calls:
            return
        namespace = self._workspace().namespace
        roots = [name.path for name in trace.activity.modules if name.parent == NO_MODULE]
        if models := {path: model for path in roots if (model := model_at(path, namespace)) is not None}:
            again = set(map(id, models.values()))
            for run in [run for run in self._runs if again.issuperset(map(id, run.live_models().values()))]:
                self._runs.remove(run)
            self._runs.append(ModelRun(report, trace, models, self._workspace))

    def of(self, model: nn.Module) -> ModelRun | None:
        ours = set(map(id, descendants([model]))) if self._runs else set()
        runs = (
            run for run in reversed(self._runs) if not ours.isdisjoint(map(id, descendants(run.live_models().values())))
        )
        return next(runs, None)
