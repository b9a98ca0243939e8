"""`%freeze`, `%%freeze` and `%unfreeze`."""

import argparse
import contextlib
import re
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.display import display

from gpumagic.magics import statements
from gpumagic.magics.cell_transformer import RunningCell, Work
from gpumagic.magics.options import Parser, as_usage_error, deliver, is_engine
from gpumagic.record.option_values import positive
from gpumagic.record.units import quoted

if TYPE_CHECKING:
    from gpumagic.control.find_models import Surroundings
    from gpumagic.control.selection import Selection

PATHS_HELP = "A module or a parameter: model.a, model.blocks[:6], model.layers.3, model.encoder.*, model.**.bias."
_MOST_PANELS = 6


def _alternation(text: str) -> tuple[int, int]:
    frozen, colon, trained = text.partition(":")
    return positive(frozen), positive(trained if colon else frozen)


FREEZE = Parser(
    "%freeze",
    "Freeze submodules so that nothing in them changes, and show the panel. `%%freeze` lasts for one cell.",
    """
%freeze                                   show the panel, and change nothing
%freeze model.a model.blocks[:6]          freeze these
%freeze model --except model.head         all but the head
%freeze -q -v change model.a              no output, and keep the result in `change`
%freeze model.a --live-stats              let BatchNorm's statistics update
%freeze model.a --for 100                 frozen for 100 optimizer steps
%freeze model.a --alternate 5:1           frozen for 5 steps, trained for 1, and so on
""",
    "what changed",
)
UNFREEZE = Parser(
    "%unfreeze",
    "Restore what gpumagic froze at or under a path. Where it froze nothing, make everything there trainable.",
    """
%unfreeze model.a                         restore it
%unfreeze model --except model.a          restore the rest
%unfreeze -q -v change model --all        also what was frozen before, such as a LoRA base
%unfreeze model.a --optimizer optimizer   and give the optimizer what it lacks
%unfreeze model.a --lr 1e-5               and train it at that rate
""",
    "what changed",
)
for _parser in (FREEZE, UNFREEZE):
    _parser.add_argument("paths", metavar="PATH", nargs="*", help=PATHS_HELP)
    _parser.add_argument(
        "--except",
        dest="excepted",
        metavar="PATH",
        nargs="+",
        action="extend",
        default=[],
        help="Leave these as they are.",
    )
FREEZE.add_argument("--live-stats", action="store_true", help="Let running statistics keep updating.")
FREEZE.add_argument("--for", dest="steps", metavar="N", type=positive, help="Unfreeze after N optimizer steps.")
FREEZE.add_argument(
    "--alternate",
    metavar="N[:M]",
    type=_alternation,
    help="Freeze for N optimizer steps and train for M (default N), until %%unfreeze.",
)
UNFREEZE.add_argument("--all", action="store_true", help="Make everything there trainable, whoever froze it.")
UNFREEZE.add_argument("--optimizer", metavar="NAME", help="Add the parameters that this optimizer lacks to it.")
UNFREEZE.add_argument("--lr", metavar="RATE", type=float, help="Give them this learning rate, in a group of their own.")


def surroundings(shell: Any) -> "Surroundings":
    from gpumagic.api.model_parts import surroundings_of
    from gpumagic.magics.notebook import Notebook

    return surroundings_of(Notebook(shell))


def _selection(around: "Surroundings", options: argparse.Namespace) -> "Selection":
    from gpumagic.api.freezing import select

    if not options.paths and len(options.excepted) > 1:  # `--except a model`
        options.paths = [options.excepted.pop()]
    return select(around, options.paths, options.excepted)


def freeze(shell: Any, line: str, cell: str | None = None) -> object:
    if cell is not None:
        run = statements.prepare(shell, cell, 2, None)[1]
        start, end = begin(shell, line, None)
        try:
            start()
            return run()
        finally:
            end(None)
    options = FREEZE.read(line)
    from gpumagic.api.freezing import freeze_in, rhythm_of

    around = surroundings(shell)
    if not (options.paths or options.excepted or options.steps or options.alternate or options.live_stats):
        _show_every_model(shell, around, options)
        return None
    with as_usage_error(ValueError):
        selection = _selection(around, options)
        change = freeze_in(around, selection, options.live_stats, rhythm_of(options.steps, options.alternate))
    deliver(shell, options, change)
    _show_panels(shell, options, selection.models, {id(target.value) for target in selection.targets})
    return None


def begin(shell: Any, line: str, cell: RunningCell | None) -> Work:
    options, undo = FREEZE.read(line), ExitStack()
    from gpumagic.api.freezing import freeze_for_now, rhythm_of

    def start() -> None:
        around = surroundings(shell)
        with as_usage_error(ValueError):
            rhythm = rhythm_of(options.steps, options.alternate)
            change = freeze_for_now(around, _selection(around, options), options.live_stats, rhythm, undo)
        deliver(shell, options, change)

    return start, lambda error: undo.close()


def unfreeze(shell: Any, line: str) -> None:
    options = UNFREEZE.read(line)
    from gpumagic.api.freezing import unfreeze_in

    around = surroundings(shell)
    optimizer = _optimizer(around, options.optimizer) if options.optimizer else None
    with as_usage_error(ValueError):
        selection = _selection(around, options)
        change = unfreeze_in(around, selection, options.all, optimizer, options.lr)
    deliver(shell, options, change)
    _show_panels(shell, options, selection.models, {id(target.value) for target in selection.targets})


def _optimizer(around: "Surroundings", path: str) -> Any:
    """A trainer's is often a property or a method's result, so the path is evaluated."""
    known = f"The notebook has: {', '.join(around.optimizers) or 'none'}."
    if not re.fullmatch(r"""\w+(\.\w+|\[(-?\d+|'[^']*'|"[^"]*")\]|(?<=\.optimizers)\(\))*""", path):
        raise UsageError(f"`{path}` is not a path to an optimizer, such as `trainer.optimizer`. {known}")
    found: Any = ...
    # Raised afterwards, since the first error's frames would keep the notebook's variables alive.
    with contextlib.suppress(NameError, AttributeError, LookupError, TypeError, RuntimeError, SyntaxError):
        found = around.optimizers.get(path) or eval(path, {"__builtins__": {}}, dict(around.namespace))
    if found is ...:
        raise UsageError(f"There is no optimizer `{path}`. {known}")
    if found is None or (type(found) is list and not found):
        raise UsageError(
            f"`{path}` does not exist yet. A trainer builds it from the trainable weights when training starts, so "
            "leave `--optimizer` out."
        )
    return found


def _show_every_model(shell: Any, around: "Surroundings", options: argparse.Namespace) -> None:
    from gpumagic.api.model_parts import ModelChange
    from gpumagic.control.module_tree import descendants, weights_of

    models = [target for target in around.models if weights_of(descendants([target.value]))]
    _show_panels(shell, options, models[:_MOST_PANELS], set())
    if rest := quoted((target.path for target in models[_MOST_PANELS:]), 20):
        deliver(shell, options, ModelChange(f"Not shown: {rest}."))
    elif not models or options.variable:
        deliver(shell, options, ModelChange("Nothing was changed." if models else "No variable holds a model yet."))


def _show_panels(shell: Any, options: argparse.Namespace, models: list[Any], reveal: set[int]) -> None:
    if not options.quiet:
        for model in models:
            from gpumagic.display.freeze_panel import FreezePanel
            from gpumagic.display.freeze_tree import FreezeTree

            tree = FreezeTree(
                model.value, model.path, lambda: surroundings(shell), lambda module: _last_run(shell, module), reveal
            )
            display(tree if is_engine(shell) else FreezePanel(tree))


def _last_run(shell: Any, model: Any) -> Any:
    runs = getattr(getattr(shell, "gpumagic", None), "model_runs", None)
    return runs.of(model) if runs else None
