"""Remedies for host memory outside tensors, and for memory in other processes."""

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.child_processes import Child, Workers
from gpumagic.diagnose.findings.host_memory import HostGrowth
from gpumagic.fixes.advice import Advice
from gpumagic.fixes.edits import Editor
from gpumagic.record.census import FIGURES, as_typed
from gpumagic.record.units import quoted


def retained(evidence: Evidence, cause: Cause) -> Advice:
    name = as_typed(cause.finding.holder or "")
    if name == FIGURES:
        return Advice(words="Call `plt.close()` after you have saved or shown each figure.")
    if cause.holding and cause.holding.kind == "cache":
        return Advice(words=f"Give the cache of `{name}` a small `maxsize`.")
    return Advice(
        words=f"Keep only what you need of each entry, such as its mean. "
        f"Or write the entries to a file, and empty `{name}`."
    )


def growth(evidence: Evidence, cause: Cause) -> Advice:
    if cause.paths:
        names = quoted(map(as_typed, cause.paths))
        return Advice(words=f"If that is too much, load {names} in parts, or keep it in a file and use `numpy.memmap`.")
    if cause.details_as(HostGrowth).is_back:
        return Advice(words="If that is too much, do the work of that line in smaller parts.")
    return Advice(
        words="No array, image or text that your variables reach explains it. Look at what that line calls. A "
        "profiler of native memory, such as memray, can see inside a library."
    )


def loader_workers(evidence: Evidence, cause: Cause) -> Advice:
    if data := cause.details_as(Workers).copied_data:
        form = 'one NumPy array of bytes, as `np.array(entries, dtype="S")` makes for ASCII text,'
        if data.entry_type not in ("str", "bytes"):
            form = "NumPy arrays or tensors, one for each field,"
        return Advice(words=f"Keep `{data.path}` in {form} which the workers share. Or lower `num_workers`.")
    return Advice(
        words="Each worker has its own copy of whatever the data set caches, and `prefetch_factor` batches. Cache "
        "less, or lower `num_workers` or `prefetch_factor`."
    )


def child_process(evidence: Evidence, cause: Cause) -> Advice:
    if command := cause.details_as(Child).measuring_command:
        where = f"`!{command}`" if Editor(evidence).has_magics else f"`{command}`"
        return Advice(words=f"To measure inside it, run {where} instead, with the same arguments.")
    if cause.details_as(Child).is_python:
        return Advice(
            words="To measure inside it, put its work under `with gpumagic.measure() as report:`, and print `report` "
            "after that block."
        )
    return Advice(words="gpumagic cannot see inside this program. Give it less to do at a time.")
