"""not-frozen and not-trained, where what happened to a weight contradicts how the program has set it up."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from gpumagic.diagnose import training
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.training import Row
from gpumagic.record.report import Severity
from gpumagic.record.trace import Site, Watched
from gpumagic.record.units import as_opening, quoted
from gpumagic.record.weight_paths import covering

_MESSAGES = {
    "stale-gradient": (
        "The weights of {parts} have `requires_grad = False`, but they still have a `.grad` from before. The optimizer "
        "updates every weight that has one, so momentum or weight decay goes on moving them."
    ),
    "moving-statistics": (
        "The weights of the norm layers in {parts} are frozen, but their running statistics still change, because "
        "they are in training mode."
    ),
    "written": "The weights of {parts} are frozen, but other code than the optimizer changed them.",
    "undone": "{first} froze {parts}, but {second} made all of that trainable again, and it trained.",
    "no-gradient": "{parts} ran, and the optimizer has its weights, but no gradient reached them. They did not learn.",
    "reentrant": (
        "{parts} got no gradient. Reentrant checkpointing gives none to a block whose input needs none, as happens "
        "after frozen layers."
    ),
    "zero-rate": "{parts} did not learn, because the learning rate of its parameter group is 0.",
    "rounded-away": "{parts} got gradients, but did not change: every update was too small for its dtype.",
    "moved-parameter": (
        "{parts} is a plain tensor that requires grad, as `.cuda()` or `.to()` on an `nn.Parameter` gives. So it is "
        "not registered in the model, no optimizer has it, and it does not learn."
    ),
    "plain-tensor": "The random values in {parts} did not learn, because a plain tensor is no `nn.Parameter`.",
}
_NOT_FROZEN = ("stale-gradient", "moving-statistics", "written", "undone")


def contradictions(evidence: Evidence) -> Iterator[Cause]:
    rows = training.weights(evidence)
    if not any(weight.reason == "optimizer" or weight.reason in ("zero-rate", "rounded-away") for weight, _ in rows):
        return  # Nothing was trained at all, which has a finding of its own.
    yield from _frozen_but_changed(evidence, rows)
    yield from _undone(evidence, rows)
    yield from _trainable_but_unchanged(evidence, rows)


def _frozen_but_changed(evidence: Evidence, rows: list[Row]) -> Iterator[Cause]:
    """A flag that was set in this cell may have been on while the weight changed."""
    parameters = [row for row in rows if row.seen.kind == "parameter"]
    frozen = [row for row in parameters if not row.seen.is_trainable and not _was_on(row.seen)]
    if len(frozen) == len(parameters):
        return
    stale = [row for row in frozen if row.weight.reason == "optimizer" and not row.seen.is_ours]
    yield from _cause(evidence, "stale-gradient", "problem", stale, parameters)
    written = [row for row in frozen if row.weight.reason == "written" and row.weight.changed and row.seen.is_ours]
    yield from _cause(evidence, "written", "note", written, parameters)
    by_hand = {seen.module for _, seen in frozen if not seen.is_ours} - {
        seen.module for _, seen in parameters if seen.is_trainable
    }
    moving = {seen.module for weight, seen in rows if weight.reason == "statistics"} & by_hand
    others = [row for row in parameters if row.seen.is_trainable]
    yield from _cause(
        evidence, "moving-statistics", "note", [row for row in frozen if row.seen.module in moving], others
    )


def _was_on(seen: Watched) -> bool:
    return any(flag.backwards for flag in seen.flags)


def _undone(evidence: Evidence, rows: list[Row]) -> Iterator[Cause]:
    """To freeze everything and then thaw a part is normal. Here a function leaves nothing of the freeze."""
    by_line: defaultdict[Site, list[Row]] = defaultdict(list)
    for row in rows:
        for flag in row.seen.flags:
            if not flag.value:
                by_line[flag.site].append(row)
    for site, frozen in by_line.items():
        lasts = [seen.flags[-1] for _, seen in frozen]
        is_at_once = all(seen.flags[0].backwards == seen.flags[-1].backwards for _, seen in frozen)
        is_in_plain_sight = all(flag.site.file_line == flag.site.line for flag in lasts) and site.file_line == site.line
        has_trained = any(weight.reason == "optimizer" for weight, _ in frozen)
        if is_at_once and not is_in_plain_sight and has_trained and all(flag.value for flag in lasts):
            first, second = evidence.place(site), evidence.place(lasts[0].site)
            words = {"first": as_opening(first), "second": second}
            yield from _cause(evidence, "undone", "problem", frozen, rows, lasts[0].site, words)


def _trainable_but_unchanged(evidence: Evidence, rows: list[Row]) -> Iterator[Cause]:
    def having(reason: str, test: Callable[[Watched], bool]) -> list[Row]:
        return [row for row in rows if row.weight.reason == reason and test(row.seen)]

    trained = having("optimizer", lambda seen: True)
    parameters = [row for row in rows if row.seen.kind == "parameter"]
    idle = having("no-gradient", lambda seen: seen.rate is not None and not seen.has_gradient) if trained else []
    checkpoint = next(iter(evidence.activity.sites_where("checkpoints")), None)
    if checkpoint and 2 * len(idle) >= len(trained):
        yield from _cause(evidence, "reentrant", "problem", idle, parameters, checkpoint)
    else:  # A library's model often has a head that the task does not use.
        yield from _cause(
            evidence, "no-gradient", "problem", [row for row in idle if not row.seen.is_in_a_library], parameters
        )
    yield from _cause(
        evidence, "zero-rate", "problem", having("zero-rate", lambda seen: not seen.is_warming_up), parameters
    )
    rounded = having("rounded-away", lambda seen: not seen.is_warming_up)
    stuck, moving = (sum(seen.elements for _, seen in group) for group in (rounded, trained))
    if 4 * stuck > moving:  # A few weights always get next to no gradient, such as a bias before a norm layer.
        yield from _cause(evidence, "rounded-away", "problem" if stuck > moving else "note", rounded, parameters)
    yield from _cause(
        evidence, "moved-parameter", "problem", having("not-a-parameter", lambda seen: seen.is_trainable), None
    )
    plain = having("not-a-parameter", lambda seen: not seen.is_trainable and not seen.is_in_a_library)
    yield from _cause(evidence, "plain-tensor", "note", plain, None)


def _cause(
    evidence: Evidence,
    kind: str,
    severity: Severity,
    chosen: list[Row],
    among: list[Row] | None,
    site: Site | None = None,
    words: dict[str, str] | None = None,
) -> Iterator[Cause]:
    """It names the outermost modules that have none of the others in `among`."""
    if chosen:
        own = [weight.path for weight, _ in chosen]
        others = {weight.path for weight, seen in among or () if seen.kind == "parameter"}.difference(own)
        models = [name.path for name in evidence.modules if name.parent < 0]
        paths = own if among is None else covering(own, others, models)
        message = _MESSAGES[kind].format(parts=quoted(paths), **words or {})
        code = "not-frozen" if kind in _NOT_FROZEN else "not-trained"
        yield Cause(
            kind, evidence.finding(code, severity, message, site=site, holder=paths[0]), site, paths=tuple(paths)
        )
