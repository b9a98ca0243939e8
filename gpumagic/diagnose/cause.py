"""A finding before it has a fix, with the details that a fix is made from."""

from dataclasses import dataclass
from typing import TypeVar

from gpumagic.record.census import Holding
from gpumagic.record.report import Finding
from gpumagic.record.trace import Call, Site

Details = TypeVar("Details")


@dataclass(frozen=True)
class Cause:
    kind: str
    """Chooses the rule that fixes it. Several kinds may share one finding's code."""
    finding: Finding
    site: Site | None = None
    holding: Holding | None = None
    calls: tuple[Call, ...] = ()
    """Calls whose graphs no backward pass used."""
    paths: tuple[str, ...] = ()
    library_object: object = None
    """The library's object that explained it, if one did."""
    details: object = None
    """Of a class that its finder defines."""

    def details_as(self, kind: type[Details]) -> Details:
        assert isinstance(self.details, kind)
        return self.details
