"""The largest batch that fits, and what each remedy would save."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.simulating import (
    DEFAULT_SECONDS,
    cards_in_words,
    checked_seconds,
    record_of,
    setting_for_function,
    simulator,
)
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.module_loads import loads, repeated_blocks
from gpumagic.diagnose.shares import lineage
from gpumagic.display.batch_table import Fit, Option
from gpumagic.dryrun.client import Simulator
from gpumagic.dryrun.job import Remedy, Result, Setting, Trial
from gpumagic.fixes.rules.submodules import patterns

_SPARE = 0.015
"""The real allocator will not place every block just as the model does."""
_LARGEST = 2**24
_SECONDS_OF_LOOPS = 2
_PRECISION, _REMEDY_PRECISION = 1.03, 1.08


@keeps_nothing_on_failure
def largest_batch(
    function: Callable[[int], object],
    *,
    on: str | None = None,
    start: int = 8,
    context: int | str | None = None,
    time_limit: float = DEFAULT_SECONDS,
) -> Fit:
    """The largest `n` for which `function(n)` fits, as `.largest`, and what each remedy would save at `start`.

    `on` names cards as for `simulate`, and defaults to this machine's. `time_limit` is for each trial.
    """
    if type(start) is not int or start < 1:
        raise ValueError(f"start should be a whole number of 1 or more, not {start!r}.")
    return find_fit(
        setting_for_function(function, "batch", on, context), "batch", start, checked_seconds(time_limit), quiet=True
    )


class _Obstacle(Exception):
    pass


@dataclass
class _Search:
    """Trials of one remedy."""

    running: Simulator
    variable: str | None
    base: Trial
    tell: Callable[[str], None]
    loads: dict[int, float | None] = dataclasses.field(default_factory=dict)
    """How full the fullest card gets at each value. None where it runs out."""
    results: dict[int, Result] = dataclasses.field(default_factory=dict)

    def at(self, value: int, explain: bool = False) -> Result:
        if value not in self.results:
            remedy = self.base.remedy.kind if self.base.remedy else ""
            self.tell(" ".join(filter(None, [remedy, self.variable and f"{self.variable} = {value:,}"])))
            values = {self.variable: value} if self.variable else {}
            result = self.running.run(
                dataclasses.replace(self.base, values=values, explain=explain, steps_in_detail=3 if explain else 1)
            )
            if result.trace is None:
                raise _Obstacle(
                    f"{result.obstacle}" + (f", with {self.variable} = {value:,}." if self.variable else ".")
                )
            shares = [
                (each.peak or 0) / ((each.card.free or 0) + (each.card.used or 0) - (each.card.context or 0))
                for each in result.trace.devices.values()
                if each.card
            ]
            self.results[value], self.loads[value] = result, None if result.trace.shortage else max(shares, default=0)
        return self.results[value]

    def peak(self, value: int) -> int | None:
        trace = self.at(value).trace
        return (
            None
            if trace is None or trace.shortage
            else max((each.peak or 0 for each in trace.devices.values()), default=0)
        )

    def largest(self, start: int, precision: float) -> int | None:
        """0 if nothing fits, and None if the value makes no difference."""
        self.at(start)
        while True:
            too_large = min((value for value, load in self.loads.items() if load is None), default=None)
            fitting = sorted(
                (value, load)
                for value, load in self.loads.items()
                if load is not None and value < (too_large or _LARGEST + 1)
            )
            low = fitting[-1][0] if fitting else 0
            if too_large is not None and too_large <= max(low + 1, low * precision):
                return low
            if too_large is None and (low >= _LARGEST or (len(fitting) > 2 and fitting[-1][1] <= fitting[-3][1])):
                return None
            self.at(_next_guess(fitting, too_large, precision))


def _next_guess(fitting: list[tuple[int, float]], too_large: int | None, precision: float) -> int:
    """Memory is nearly linear in the batch, so aim just short of where the line says the card is full."""
    if not fitting:
        return max(1, (too_large or 1) // 4)
    low, load = fitting[-1]
    slope = (load - fitting[-2][1]) / (low - fitting[-2][0]) if len(fitting) > 1 else 0
    aim = low + (0.96 - load) / slope if slope > 0 else low * 8 if len(fitting) > 1 else low * 0.96 / max(load, 1 / 64)
    if too_large is not None and aim >= too_large:
        aim = (
            max(too_large / precision**2, low) if len(fitting) > 1 and aim < too_large * 1.05 else (low + too_large) / 2
        )
    return min(max(int(aim), int(low * precision), low + 1), (too_large or _LARGEST + 1) - 1)


def find_fit(setting: Setting, variable: str | None, start: int, seconds: float, quiet: bool) -> Fit:
    base = Trial(seconds, cut_loops_after=seconds / DEFAULT_SECONDS * _SECONDS_OF_LOOPS, spare=_SPARE)
    cards = cards_in_words(setting)
    with simulator(setting, True, quiet) as (running, tell):
        plain = _Search(running, variable, base, tell)
        try:
            first = plain.at(start, explain=True)
            largest = plain.largest(start, _PRECISION) if variable else None
        except _Obstacle as obstacle:
            return Fit(variable, start, None, cards, (), (str(obstacle),), False)
        options = [Option("as it is", "", plain.peak(start), largest)]
        for remedy, option in _remedies(setting, first):
            search = _Search(running, variable, dataclasses.replace(base, remedy=remedy), tell)
            options += _tried(search, option, start, largest)
        if variable and start > 1:
            half = min(start // 2, largest or start)
            name, line = "half the batch, accumulated", f"{variable} = {half}"
            option = Option(
                name if half == start // 2 else "a smaller batch, accumulated",
                f"{line}  # and step every {-(-start // half)} batches",
                None,
                None,
                "with BatchNorm",
            )
            options += _tried(
                _Search(running, variable, dataclasses.replace(base, remedy=Remedy("accumulate")), tell),
                option,
                half,
                None,
            )
    is_complete = all(result.is_complete for result in plain.results.values())
    notices = record_of(setting, plain.results.get(largest or start, first)).notices
    return Fit(variable, start, largest, cards, tuple(options), notices, is_complete)


def _tried(search: _Search, option: Option, value: int, to_beat: int | None) -> list[Option]:
    try:
        peak = search.peak(value)
        if to_beat and to_beat != value:
            search.at(to_beat)
        return [
            dataclasses.replace(
                option, peak=peak, largest=None if to_beat is None else search.largest(value, _REMEDY_PRECISION)
            )
        ]
    except _Obstacle as obstacle:
        return [dataclasses.replace(option, obstacle=str(obstacle))]


def _remedies(setting: Setting, result: Result) -> list[tuple[Remedy, Option]]:
    if result.trace is None or not result.trace.activity.calls or not result.trace.devices:
        return []
    trace, evidence = result.trace, Evidence(result.trace, result.census)
    names = trace.activity.modules
    root = max(trace.activity.calls, key=lambda call: call.weight).module
    model, kind = names[root].path, names[root].kind
    half = "bfloat16" if setting.cards[0].capability >= (8, 0) else "float16"
    line = f'{model}.forward = torch.autocast("cuda", torch.{half})({model}.forward)' + "  # and use a GradScaler" * (
        half == "float16"
    )
    found = [(Remedy("autocast", kind), Option("mixed precision", line, None, None, "yes"))]
    device = (
        trace.shortage.device if trace.shortage else max(trace.devices, key=lambda name: trace.devices[name].peak or 0)
    )
    instant = evidence.critical(device)
    load = loads(names, instant.blocks if instant else [])
    if pattern := " ".join(patterns(names, repeated_blocks(names, load, within=root))):
        paths = tuple(path.removeprefix(model) for path in pattern.split())
        found.append(
            (Remedy("recompute", kind, paths), Option("recompute the blocks", f"%recompute {pattern}", None, None))
        )
    dominant = next(
        (each.holder for each in record_of(setting, result).findings if each.code == "dominant-module"), None
    )
    # Offloading the trunk would be training on the CPU.
    trunk = {a for m in load if f"{names[m].path}.*" in (pattern or "").split() for a in lineage(names, m)}
    inside = (m for m in load if m not in trunk and root in lineage(names, m))
    parts = [m for m in inside if 0 < 4 * load[m].weights < 3 * load[root].weights]
    part = dominant or (names[max(parts, key=lambda m: load[m].total)].path if parts else None)
    if part and part.startswith(model):
        found.append(
            (
                Remedy("offload", kind, (part.removeprefix(model),)),
                Option("offload the largest part", f"%offload {part}", None, None),
            )
        )
    return found
