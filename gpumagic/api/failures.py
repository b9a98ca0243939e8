"""A traceback keeps the variables of its frames. These functions let go of them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gpumagic.internals import call_stack, user_code

P = ParamSpec("P")
T = TypeVar("T")


def keeps_nothing_on_failure(function: Callable[P, T]) -> Callable[P, T]:
    """IPython keeps the last error, and our frames in it would keep the user's models, or a block half left."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            for cause in call_stack.causes(error):
                call_stack.clear_frames(cause, lambda file: not user_code.is_user_file(file), until_kept=True)
            raise

    return call
