"""`%gpuwho` and `%gpufree`."""

from typing import Any

from gpumagic.magics.options import Parser, as_usage_error, deliver
from gpumagic.record.gaps import UnavailableError

WHO = Parser(
    "%gpuwho",
    "List who holds tensor memory now, per device, largest first.",
    """
%gpuwho                         show the list
%gpuwho -q -v held              keep it in `held`
""",
    "the list",
)
FREE = Parser(
    "%gpufree",
    "Release the last traceback and displayed values that hold tensors, collect garbage, and empty CUDA's cache.",
    """
%gpufree                        release only what IPython holds
%gpufree model optimizer        delete these variables too
""",
    "what was freed",
)
FREE.add_argument("names", metavar="NAME", nargs="*", help="A variable to delete. No other is touched.")


def gpuwho(shell: Any, line: str) -> None:
    options = WHO.read(line)
    from gpumagic.api.holders_and_free import holders_in
    from gpumagic.magics.notebook import Notebook

    with as_usage_error(UnavailableError):
        holders = holders_in(Notebook(shell))
    deliver(shell, options, holders)


def gpufree(shell: Any, line: str) -> None:
    options = FREE.read(line.replace(",", " "))
    from gpumagic.api.holders_and_free import free_in
    from gpumagic.magics.notebook import Notebook

    with as_usage_error(NameError, UnavailableError):
        freed = free_in(Notebook(shell), options.names)
    deliver(shell, options, freed)
