"""What a killed process's last figures show."""

from gpumagic.display.message import Message
from gpumagic.display.outline import label_of, shortened
from gpumagic.record.census import FIGURES, OUTSIDE_TENSORS
from gpumagic.record.progress import GrowingHolder, Progress
from gpumagic.record.report import HOST, Source
from gpumagic.record.units import MiB, listing, plural, size

_NEARLY_FULL, _SECONDS_TO_FULL = 0.05, 2
_LARGE_RISE = 64 * MiB


def killed_run(progress: Progress) -> Message:
    steps = f" and {plural(progress.steps, 'optimizer step')}" if progress.steps else ""
    rise = progress.resident - progress.start
    tensors = listing([f"{size(peak)} on {device}" for device, peak in progress.tensors.items()], 8)
    details = [
        _cause(progress),
        *map(_growth, progress.growing),
        *(f"{group.label} had grown to {size(group.end or group.peak)}." for group in progress.children),
        f"The process had {size(progress.resident)} of host memory, and began with {size(progress.start)}.",
        f"It rose mostly during {_line(progress.rising)}." if progress.rising and rise >= _LARGE_RISE else "",
        f"The tensors' peak was {tensors}." if tensors else "",
        f"It was last seen running {_line(progress.running)}." if progress.running else "",
    ]
    headline = (
        f"The process that ran {progress.name} was killed or crashed, after about {progress.seconds:,.0f} s{steps}."
    )
    return Message(headline, tuple(filter(None, details)))


def _cause(progress: Progress) -> str:
    left = f"{size(progress.left)} of {size(progress.limit)}"
    if progress.left <= max(_NEARLY_FULL * progress.limit, _SECONDS_TO_FULL * progress.rate):
        falling = f", and that fell by {size(progress.rate)} a second" if progress.rate >= MiB else ""
        return f"It very likely ran out of host memory: only {left} was left{falling}."
    return f"Its last figures do not show that memory was the cause: {left} of host memory was still free."


def _growth(holder: GrowingHolder) -> str:
    place = "in host memory" if holder.device in (HOST, OUTSIDE_TENSORS) else f"on {holder.device}"
    name = "The number of open matplotlib figures" if holder.path == FIGURES else f"`{holder.path}`"
    line = f" It is filled in {_line(holder.source)}." if holder.source else ""
    return (
        f"{name} was growing by {size(holder.rise / max(holder.seconds, 0.1))} a second. It had {holder.contents} with "
        f"{size(holder.bytes)} {place}.{line}"
    )


def _line(source: Source) -> str:
    return label_of(source) + (f": `{shortened(source.text, 200).replace('`', chr(39))}`" if source.text else "")
