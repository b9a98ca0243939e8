"""Watch calls of a library function for a while."""

import functools
from collections.abc import Callable
from typing import Any

from gpumagic.internals.dynamo import hide_from_compiler


def surround(
    owner: object, name: str, before: Callable[..., None] | None = None, after: Callable[[], None] | None = None
) -> Callable[[], None]:
    """Call `before` (with the same arguments) and `after` around `owner.name`. Returns the undo."""
    original = getattr(owner, name)
    active = True

    @hide_from_compiler
    def watched(*args: Any, **kwargs: Any) -> Any:
        if active and before:
            before(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            if active and after:
                after()

    def undo() -> None:
        nonlocal active
        active = False  # Someone may have kept, or wrapped, our wrapper.
        if getattr(owner, name) is watched:
            setattr(owner, name, original)

    setattr(owner, name, functools.update_wrapper(watched, original))
    return undo


def replace(owner: object, **members: Any) -> None:
    """For good. Only the simulation's child may do this."""
    for name, member in members.items():
        setattr(owner, name, member)
