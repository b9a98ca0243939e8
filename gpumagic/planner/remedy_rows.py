"""The rows of `%%gpufit`'s table. They are the changes that `%gpufix` would try, each by itself."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumagic.display.batch_table import Option
from gpumagic.dryrun.job import Result, Trial
from gpumagic.fixes import wording
from gpumagic.planner.search import Search
from gpumagic.planner.trials import Outcome, Trials
from gpumagic.planner.versions import OfFunction

_NAMES = {
    "recompute": "recompute the blocks",
    "rows": "rows in pieces",
    "logits": "the loss in pieces",
    "offload": "offload the largest part",
    "offload-optimizer": "offload the optimizer",
    "accumulate": "a smaller batch, accumulated",
    "sdpa": "fused attention",
    "half-weights": "16-bit weights",
    "8-bit-optimizer": "an 8-bit optimizer",
}
_SET_THE_BATCH = ("rows", "accumulate", "in-pieces")


class RemedyRow(NamedTuple):
    option: Option
    trial: Trial
    result: Result
    """Of the trial that chose it."""
    sets_the_batch: bool
    """No largest value is looked for then."""


def rows(trials: Trials) -> Iterator[RemedyRow]:
    start = trials.run(trials.versions.original, "looking for remedies")
    trials.tighten(start.peak / 2)
    start = trials.judged(start)
    trials.are_explained = False
    is_function = isinstance(trials.versions, OfFunction)
    for change, outcome in Search(trials, start).each_alone():
        if change.kind == "accumulate" and not _is_about_the_batch(trials, start):
            continue
        line, where = wording.line_and_place(change)
        numbers = {"same": "no", "rounding": "only rounding", "differs": "yes", None: "not checked"}[change.proof]
        name = _NAMES.get(change.kind, change.kind.replace("-", " "))
        if is_function and change.edits[0].form == "command":
            where = "once the model is built"
        option = Option(name, line, None, None, numbers, where=where, caveat=change.caveat)
        yield RemedyRow(option, trials.with_limit(outcome.version), outcome.result, change.kind in _SET_THE_BATCH)


def _is_about_the_batch(trials: Trials, start: Outcome) -> bool:
    """Whether the searched variable, if there is one, is the batch of one GPU or of them all."""
    batch = start.at_peak.batch if start.at_peak else None
    return all(value and batch in (value, value * len(trials.setup.gpus)) for value in trials.values.values())
