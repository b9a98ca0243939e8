"""Results that show themselves as text in a terminal, and as HTML in a notebook."""

from abc import ABC, abstractmethod
from typing import Any


class Shown(ABC):
    @abstractmethod
    def _text(self) -> str: ...

    @abstractmethod
    def _repr_html_(self) -> str: ...

    def __repr__(self) -> str:
        return self._text()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._text())
