"""A finding before it has a fix, with the facts that a fix is made from."""

from dataclasses import dataclass, field
from typing import Any

from gpumagic.record.census import Holding
from gpumagic.record.report import Finding
from gpumagic.record.trace import Call, Site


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
    facts: dict[str, Any] = field(default_factory=dict)
