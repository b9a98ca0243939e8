"""The GPUs and the host, with a short history: what the live panel shows, as text and static HTML."""

from collections import defaultdict, deque

from markupsafe import Markup

from gpumagic.display import html, text
from gpumagic.display.outline import gpu_parts
from gpumagic.display.shown import Shown
from gpumagic.record.live import Dial
from gpumagic.record.report import HOST
from gpumagic.record.units import size

_HISTORY = 120


class Dials(Shown):
    def __init__(self, first: list[Dial]) -> None:
        self._history: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self.update(first)

    def update(self, dials: list[Dial]) -> None:
        self._rows = [(dial, _parts(dial), self._extend_history(dial)) for dial in dials]

    def body(self, is_live: bool = True) -> str:
        """The HTML without its styles, which the live panel sends only once."""
        return html.render("watch.html", rows=self._rows, width=_HISTORY, is_live=is_live)

    def _extend_history(self, dial: Dial) -> str:
        """Returns the points of its polygon."""
        gpu, history = dial.whole_gpu, self._history[dial.whole_gpu.uuid]
        history.append(gpu.used if gpu.used is not None else (gpu.tensors or 0) + (gpu.cache or 0))
        top, left = max(*history, 1) * 1.15, _HISTORY - len(history)
        points = " ".join(f"{left + x + 1},{100 - 100 * used / top:.0f}" for x, used in enumerate(history))
        return f"{left},100 {points} {_HISTORY},100"

    def _text(self) -> str:
        rows = [
            (dial.name, ", ".join(f"{name} {size(count)}" for _, name, count in parts)) for dial, parts, _ in self._rows
        ]
        return text.joined([text.table(rows)])

    def _repr_html_(self) -> str:
        return html.render("framed.html", body=Markup(self.body(is_live=False)))


def _parts(dial: Dial) -> list[tuple[str, str, int | None]]:
    gpu = dial.whole_gpu
    if dial.name != HOST:
        return gpu_parts(gpu)
    return [
        ("tensors", "this process", gpu.this_process),
        ("others", "other processes", gpu.other_processes),
        ("free", "free", gpu.free),
    ]
