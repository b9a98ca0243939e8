"""What a change costs, from the work that two simulations counted."""

import dataclasses

from gpumagic.internals.host_limit import host_room
from gpumagic.planner.trials import Outcome
from gpumagic.record.units import MiB, listing, size

_USABLE = 0.8
"""Of the host's free memory. The rest is for what a simulation does not see."""


def slowdown(before: Outcome, after: Outcome) -> float:
    return after.result.work.seconds / before.result.work.seconds


def of_a_round_trip(before: Outcome, count: int) -> float:
    """The slowdown from sending so many bytes to the host and back in each step."""
    work = before.result.work
    return dataclasses.replace(work, copied=work.copied + 2 * count * max(1, work.steps)).seconds / work.seconds


def overflows_the_host(first: Outcome, after: Outcome) -> str:
    """Why, as it follows "it". Empty if there is room."""
    needed, left = after.result.work.host_peak - first.result.work.host_peak, host_room()[1]
    if needed > _USABLE * left:
        return f"needs {size(needed)} more of the host's memory, and only {size(left)} is free"
    return ""


def in_words(before: Outcome, after: Outcome) -> str:
    old, new, costs = before.result.work, after.result.work, []
    whole = old.arithmetic + old.arithmetic_on_cpu
    if whole and (more := (new.arithmetic + new.arithmetic_on_cpu) / whole - 1) >= 0.01:
        costs.append(f"does {more:.0%} more arithmetic")
    if whole and (moved := (new.arithmetic_on_cpu - old.arithmetic_on_cpu) / whole) >= 0.01:
        costs.append(f"moves {moved:.0%} of the arithmetic to the CPU")
    if new.steps and (copied := (new.copied - old.copied) // new.steps) >= MiB:
        costs.append(f"copies {size(copied)} in each step")
    if (kept := new.host_peak - old.host_peak) >= MiB:
        costs.append(f"takes {size(kept)} of the host's memory")
    return f"It {listing(costs, 4)}." if costs else ""
