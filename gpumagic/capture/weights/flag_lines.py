"""Which of the user's lines set each weight's `requires_grad`. The flag is read once the line has run."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from gpumagic.internals import call_stack, modules, tensors
from gpumagic.record.trace import FlagSet, Site

_SETS_A_FLAG = re.compile(r"(\w+)((?:\.\w+|\[-?\d+\])*)\.requires_grad(?:_\(|\s*=(?!=))")
_KEPT = 2


def may_set_flags(code: CodeType) -> bool:
    return "requires_grad" in code.co_names or "requires_grad_" in code.co_names


class FlagLines:
    def __init__(self, text_of: Callable[[Site], str]) -> None:
        self._text_of = text_of
        self._history: defaultdict[int, list[FlagSet]] = defaultdict(list)
        self.running: tuple[FrameType, Site, re.Match[str], int] | None = None

    def history(self, weight: Any) -> tuple[FlagSet, ...]:
        return tuple(self._history.get(id(weight), ()))

    def begin_line(self, frame: FrameType, site: Site, backwards: int) -> None:
        if found := _SETS_A_FLAG.search(self._text_of(site)):
            self.running = frame, site, found, backwards

    def end_line(self) -> None:
        if self.running is None:
            return
        (frame, site, found, backwards), self.running = self.running, None
        value = call_stack.read_locals(frame).get(found[1], frame.f_globals.get(found[1]))
        for name, index in re.findall(r"\.(\w+)|\[(-?\d+)\]", found[2]):
            value = _member(value, name, int(index or 0))
        parts = modules.tree(value) if modules.is_module(value) else ()
        weights = (
            [value] if tensors.is_tensor(value) else [one for _, _, module in parts for one in modules.weights(module)]
        )
        with tensors.undisturbed():
            for weight in filter(tensors.is_parameter, weights):
                history, latest = self._history[id(weight)], FlagSet(site, tensors.requires_grad(weight), backwards)
                history[:] = [*(flag for flag in history if flag.site != site), latest][-_KEPT:]


def _member(value: Any, name: str, index: int) -> Any:
    """Without running any of the user's code."""
    if modules.is_module(value):
        tables = {key: member for table in modules.TABLES for key, member in modules.table(value, table)}
        if name:
            return tables.get(name)
        value = list(modules.children(value).values())
    if name:
        return inspect.getattr_static(value, name, None)
    return value[index] if type(value) in (list, tuple) and -len(value) <= index < len(value) else None
