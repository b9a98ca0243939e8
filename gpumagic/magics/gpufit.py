"""`%%gpufit`."""

import argparse
import ast
import os
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.display import DisplayHandle

from gpumagic.magics.cell_transformer import lines_as_shown
from gpumagic.magics.options import Parser, as_usage_error, deliver, interrupted_in_one_line
from gpumagic.magics.simulating import add_options, setting_for
from gpumagic.record.census import root_of
from gpumagic.record.names import stored_names
from gpumagic.record.option_values import positive

if TYPE_CHECKING:
    from collections.abc import Generator

    from gpumagic.dryrun.job import SimulationSetup

FIT = Parser(
    "%%gpufit",
    "Find the largest value of a variable with which the cell fits, and what each remedy would save. The cell runs "
    "in a simulation, which changes no variable.",
    """
%%gpufit batch_size                         on this machine's GPUs
%%gpufit batch_size --on T4 -q -v fit       on a T4; the answer is in `fit.largest`
%%gpufit cfg.patch --on T4 --step 16        a part of a variable, in multiples of 16
%%gpufit                                    which GPUs are enough
%%gpufit --on 2x11GiB --context 300MiB      that, and the table of remedies for these GPUs
%%gpufit n --on L4 --after setup            after the cell behind the simulated report `library_object`
%%gpufit n --on L4 --time-limit 300         allow each simulation more time
%gpufit org/model --on T4 --tokens 2048     inference, LoRA and full training of a model on the hub, or in a folder
""",
    "the result",
)
FIT.add_argument(
    "name",
    metavar="VARIABLE",
    nargs="?",
    help="A whole number, such as n, cfg.patch or config['batch']. On one line, a language model's name or folder.",
)
FIT.add_argument("--step", metavar="N", type=positive, default=1, help="Try only multiples of N.")
FIT.add_argument("--tokens", metavar="N", type=positive, help="For a model: the tokens in each row (default 1024).")
add_options(FIT)


def gpufit(shell: Any, line: str, cell: str | None = None) -> None:
    options = FIT.read(line)
    results = _for_a_model(shell, options) if cell is None else _for_a_cell(shell, options, line, cell)
    with as_usage_error(ValueError), interrupted_in_one_line("The search"), closing(results):
        _show_as_they_come(shell, options, results)


def _show_as_they_come(shell: Any, options: argparse.Namespace, results: Iterator[object]) -> None:
    """The last one stays, also after an interrupt. A terminal cannot update its output, so it gets only that one."""
    handle: Any = DisplayHandle()
    can_update = hasattr(shell, "kernel") and not options.quiet
    last = None
    try:
        for result in results:
            if can_update:
                (handle.display if last is None else handle.update)(result)
            last = result
    finally:
        if last is not None:
            deliver(shell, argparse.Namespace(variable=options.variable, quiet=options.quiet or can_update), last)


def _for_a_cell(shell: Any, options: argparse.Namespace, line: str, cell: str) -> "Generator[object]":
    if options.tokens:
        raise UsageError("`--tokens` is for a model's name, as in `%gpufit org/model --tokens 2048`.")
    if options.step > 1 and not options.name:
        raise UsageError("`--step` is for a variable, as in `%%gpufit size --step 16`.")
    path = options.name and _checked_path(options.name)
    from gpumagic.magics.notebook import Notebook
    from gpumagic.planner.fitting import Question, answers, gpus_to_start_from
    from gpumagic.planner.simulation import DEFAULT_SECONDS

    options.on, has_gpus = gpus_to_start_from(options.on, path)
    setup = setting_for(shell, options, lines_as_shown(shell, f"%%gpufit {line}", cell), cell, path)
    if path:
        _check_value(shell, path, setup)
    question = Question(path, step=options.step, has_gpus=has_gpus)
    yield from answers(Notebook(shell), setup, question, options.time_limit or DEFAULT_SECONDS, options.quiet)


def _for_a_model(shell: Any, options: argparse.Namespace) -> "Generator[object]":
    from gpumagic.planner.model_jobs import DEFAULT_TOKENS, fit_model
    from gpumagic.planner.simulation import DEFAULT_SECONDS

    if not options.name or options.after:
        raise UsageError("Name a model, as in `%gpufit org/model --on T4`. For a cell, use `%%gpufit`.")
    value = shell.user_ns.get(options.name.strip("{}$"))
    name = os.fspath(value) if isinstance(value, str | os.PathLike) else options.name
    tokens, seconds = options.tokens or DEFAULT_TOKENS, options.time_limit or DEFAULT_SECONDS
    yield from fit_model(name, options.on, options.context, tokens, seconds)


def _checked_path(text: str) -> str:
    try:
        whole = node = ast.parse(text, mode="eval").body
    except SyntaxError:
        whole = node = ast.Constant(None)
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        node = node.value
    if not isinstance(node, ast.Name):
        raise UsageError(
            f"{text!r} is not a variable name, or a path such as `cfg.patch`. For a model's name, use `%gpufit` with "
            "one percent sign."
        )
    return ast.unparse(whole)


def _check_value(shell: Any, path: str, setup: "SimulationSetup") -> None:
    """Its value in the cell is found by running that."""
    name = root_of(path)
    if any(name in stored_names(ast.parse(cell.python)) for cell in setup.cells):
        return
    value = shell.user_ns.get(name)
    if value is None or (path == name and (type(value) is not int or value < 1)):
        raise UsageError(f"`{path}` should be a whole number of 1 or more, set in the cell or before it.")
