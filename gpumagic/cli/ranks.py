"""Under `torchrun`: a file for each rank, and every rank's report for rank 0."""

import datetime
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gpumagic.api.report import Report
from gpumagic.record.codec import decode
from gpumagic.record.report import Record

_PATIENCE, _PATIENCE_AFTER_FAILURE = datetime.timedelta(minutes=5), datetime.timedelta(seconds=2)


def _place() -> tuple[int, int] | None:
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(count)) if rank.isdecimal() and count.isdecimal() and int(count) > 1 else None


_PLACE, _SETTINGS = _place(), dict(os.environ)
"""As the launcher set them. The script may change its environment."""


def label() -> str:
    return f", rank {_PLACE[0]}" if _PLACE else ""


def own_file(path: str) -> str:
    """`run.json` becomes `run.rank1.json`."""
    stem, suffix = os.path.splitext(path)
    return f"{stem}.rank{_PLACE[0]}{suffix}" if _PLACE else path


@contextmanager
def gathered(report: Report, has_failed: bool) -> Iterator[list[Report] | None]:
    """What this rank should print: all the reports, its own alone, or nothing.

    They go through the launcher's store, since a script may have no process group, or has destroyed it by now.
    """
    store, everyone = None, list[Report]([report])
    if _PLACE and _SETTINGS.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with suppress(RuntimeError, OSError):  # A rank is missing, so each speaks for itself.
            store = _store(_PATIENCE_AFTER_FAILURE if has_failed else _PATIENCE)
            store.set(str(_PLACE[0]), json.dumps(report.to_dict()))
            if _PLACE[0] == 0:
                everyone = [Report._of(decode(Record, json.loads(store.get(str(rank))))) for rank in range(_PLACE[1])]
            elif not has_failed and store.get("printed") == b"all":  # An exit before that may end rank 0 too.
                everyone = []
    try:
        yield everyone or None
    finally:
        if store and _PLACE and _PLACE[0] == 0:
            with suppress(RuntimeError, OSError):
                store.set("printed", "all" if everyone[1:] else "own")


def _store(patience: datetime.timedelta) -> Any:
    dist = importlib.import_module("torch.distributed")

    store = dist.TCPStore(_SETTINGS["MASTER_ADDR"], int(_SETTINGS["MASTER_PORT"]), is_master=False, timeout=patience)
    return dist.PrefixStore(f"gpumagic/{_SETTINGS.get('TORCHELASTIC_RESTART_COUNT')}", store)
