"""Any function whose rows do not affect each other, a few rows at a time."""

from collections.abc import Callable
from typing import Any

from gpumagic.control.offload_recompute.rows_in_pieces import function_in_pieces


def rows(function: Callable[..., Any], *arguments: Any, pieces: int) -> Any:
    """`function(*arguments)`, worked out in so many pieces of the arguments' rows. Gradients flow through it."""
    if not callable(function):
        raise TypeError(f"The first argument should be a function, not a {type(function).__name__}. Use a `lambda`.")
    if type(pieces) is not int or pieces < 1:
        raise ValueError(f"pieces should be a whole number of 1 or more, not {pieces!r}.")
    return function_in_pieces(function, arguments, pieces)
