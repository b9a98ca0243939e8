"""Loops run in full while there is time. After that a long one is cut short, so that what follows it is seen too."""

import ast
import time
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader

from gpumagic.dryrun.world import world
from gpumagic.internals.patches import replace

LOOP = "__simulated_loop__"
_FEWEST_ROUNDS = 3
_SHORTEST_SECONDS = 1


class Loop:
    """Not a generator, which would keep each item alive while the next is made."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._rounds, self._began = iter(items), 0, time.monotonic()
        self._frees = self._count_frees()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        world.check_time()
        item = next(self._items)
        # A loop that only builds, and frees next to nothing on a card, must finish: what follows needs all its layers.
        is_late = time.monotonic() > max(world.cut_loops_at, self._began + _SHORTEST_SECONDS)
        if is_late and self._rounds >= _FEWEST_ROUNDS and self._count_frees() > self._frees + 8 * self._rounds:
            world.is_complete = False
            world.note(f"Cut a loop short after {self._rounds:,} rounds, to stay within `--time-limit`")
            raise StopIteration
        self._rounds += 1
        return item

    @staticmethod
    def _count_frees() -> int:
        return sum(card.events - len(card.used) for card in world.cards)


def install() -> None:
    iterate = DataLoader.__iter__

    def in_this_process(loader: DataLoader[Any]) -> Loop:
        vars(loader).update(num_workers=0, pin_memory=False, persistent_workers=False)
        return Loop(iterate(loader))

    replace(DataLoader, __iter__=in_this_process)


def compile_cell(python: str, filename: str, pinned: Mapping[str, int]) -> CodeType:
    """`pinned` variables get their value back after each of the cell's own assignments."""
    tree = _Rewriter(pinned).visit(ast.parse(python, filename))
    code: CodeType = compile(
        ast.fix_missing_locations(tree), filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
    )
    return code


class _Rewriter(ast.NodeTransformer):
    def __init__(self, pinned: Mapping[str, int]) -> None:
        self._pinned = pinned

    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        node.iter = ast.copy_location(ast.Call(ast.Name(LOOP, ast.Load()), [node.iter], []), node.iter)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return _Rewriter({}).generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> list[ast.stmt]:
        stored = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        again = (
            ast.Assign([ast.Name(name, ast.Store())], ast.Constant(self._pinned[name]))
            for name in stored & self._pinned.keys()
        )
        return [node, *(ast.copy_location(each, node) for each in again)]

    visit_AnnAssign = visit_Assign
