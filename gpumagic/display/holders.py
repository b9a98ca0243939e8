"""The list of who holds memory now."""

from collections.abc import Sequence
from typing import overload

from gpumagic.display import html, text
from gpumagic.display.outline import gpu_parts
from gpumagic.display.shown import Shown
from gpumagic.record.live import Dial
from gpumagic.record.report import HOST, Holder
from gpumagic.record.units import size

_SHOWN = 12
_NOTHING = "No tensors of this process hold any memory."
_NOTEWORTHY_SHARE = 0.02


class Holders(Shown, Sequence[Holder]):
    """Largest first. Each device's entries add up to what is allocated on it."""

    def __init__(
        self, holders: tuple[Holder, ...], host_holders: tuple[Holder, ...], gpus: Sequence[Dial], gaps: Sequence[str]
    ) -> None:
        self._holders, self.host_holders = holders, host_holders
        """Who holds host memory outside tensors."""
        self._gpus = [dial for dial in gpus if _is_much(dial, _used(dial) - (dial.whole_gpu.tensors or 0))]
        caches = [
            f"{size(dial.whole_gpu.cache)} on {dial.name} is PyTorch's cache of freed blocks. This process can use it "
            "again, and `%gpufree` gives it back to other processes."
            for dial in self._gpus
            if _is_much(dial, dial.whole_gpu.cache or 0)
        ]
        self._remarks = [*caches, *gaps]

    @overload
    def __getitem__(self, index: int) -> Holder: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Holder]: ...
    def __getitem__(self, index: int | slice) -> Holder | Sequence[Holder]:
        return self._holders[index]

    def __len__(self) -> int:
        return len(self._holders)

    def _groups(self) -> list[tuple[str, int, list[Holder]]]:
        names = sorted({holder.device for holder in self}, key=lambda name: (name == HOST, len(name), name))
        groups = [[holder for holder in self if holder.device == name] for name in names]
        places = [(f"on {group[0].device}", group) for group in groups]
        if self.host_holders:
            places.append(("of host memory outside tensors", list(self.host_holders)))
        return [(place, sum(holder.bytes for holder in group), group) for place, group in places]

    def _text(self) -> str:
        blocks = []
        for place, total, holders in self._groups():
            rest = holders[2 * _SHOWN :]
            small = [Holder(f"({len(rest)} smaller)", "", sum(holder.bytes for holder in rest), 0)] if rest else []
            blocks.append([f"{size(total)} {place}", *text.holder_rows([*holders[: 2 * _SHOWN], *small])])
        remarks = [line for amount in (*map(_whole, self._gpus), *self._remarks) for line in text.paragraph(amount)]
        return text.joined([*(blocks or [[_NOTHING]]), remarks])

    def _repr_html_(self) -> str:
        parts = {"gpus": self._gpus, "remarks": self._remarks, "most": _SHOWN, "nothing": _NOTHING}
        return html.render("holders.html", groups=self._groups(), **parts)


def _used(gpu: Dial) -> int:
    if gpu.whole_gpu.used is not None:
        return gpu.whole_gpu.used
    return (gpu.whole_gpu.tensors or 0) + (gpu.whole_gpu.cache or 0)


def _is_much(gpu: Dial, count: int) -> bool:
    return count > _NOTEWORTHY_SHARE * (gpu.whole_gpu.total or 0)


def _whole(gpu: Dial) -> str:
    parts = ", ".join(f"{name} {size(count)}" for _, name, count in gpu_parts(gpu.whole_gpu) if count != 0)
    others = "".join(f" Process {process.pid} holds {size(process.bytes)}." for process in gpu.whole_gpu.others[:4])
    return f"All of {gpu.name}: {parts}.{others}"
