"""Rewrite a training step so that it takes its batch in parts, and adds their gradients up."""

import ast
import textwrap
from dataclasses import dataclass

from gpumagic.diagnose.program import Statement, names_in, stored_names
from gpumagic.fixes.strain import Strain
from gpumagic.record.report import MAPPING, Shaped
from gpumagic.record.trace import Backward, Call


@dataclass(frozen=True)
class Step:
    statements: list[Statement]
    """From the model's call to the backward pass."""
    loss: ast.expr
    is_mean: bool
    batch: dict[str, Shaped]
    """The variables to take rows from."""
    made: list[str]
    results: dict[str, Shaped]
    """The variables that it makes, and that later code may read."""
    taken: set[str]

    def in_parts(self, rows: int) -> str:
        start, part, share = map(self._free, ("start", "part", "share"))
        name, form = next(iter(self.batch.items()))
        length = f"len(next(iter({name}.values())))" if form.dtype == MAPPING else f"len({name})"
        cuts = {
            name: f"{{key: value[{part}] for key, value in {name}.items()}}"
            if form.dtype == MAPPING
            else f"{name}[{part}]"
            for name, form in self.batch.items()
        }
        lists = {name: self._free(f"{name}_parts") for name in self.results}
        weighted = f" * {share}" * self.is_mean
        body = [
            f"{part} = slice({start}, {start} + {rows})",
            *([f"{share} = min({rows}, {length} - {start}) / {length}"] if self.is_mean else []),
            *(_cut(each.node, cuts) for each in self.statements[:-1] if not _clears(each)),
            _cut(ast.parse(f"(({ast.unparse(self.loss)}){weighted}).backward()"), cuts),
            *(
                f"{lists[name]}.append({name}.detach(){weighted * (not form.shape)})"
                for name, form in self.results.items()
            ),
            *([f"del {', '.join(self.made)}"] if self.made else []),
        ]
        return "\n".join(
            [
                *(ast.unparse(each.node) for each in self.statements if _clears(each)),
                *(f"{each} = []" for each in lists.values()),
                f"for {start} in range(0, {length}, {rows}):",
                textwrap.indent("\n".join(body), "    "),
                *(
                    f"{name} = {'torch.cat' if form.shape else 'sum'}({lists[name]})"
                    for name, form in self.results.items()
                ),
            ]
        )

    def _free(self, name: str) -> str:
        return self._free(f"{name}_") if name in self.taken else name


def find_step(strain: Strain, call: Call) -> Step | None:
    """None unless the loss was seen to be a mean or a sum, and every tensor that has the batch's rows has a name."""
    program, activity = strain.evidence.program, strain.evidence.trace.activity
    twin = next(
        (each for each in activity.calls if each[7:9] == call[7:9] and each.stack == call.stack and each.variables),
        None,
    )
    backward = next((each for each in activity.backwards if twin and each.start > twin.start), None)
    if twin is None or backward is None or not backward.reduction or not backward.stack or backward.keeps_graph:
        return None
    statements = _between(strain, twin, backward)
    ending = getattr(statements[-1].node, "value", None) if statements else None
    if (
        not isinstance(ending, ast.Call)
        or getattr(ending.func, "attr", "") != "backward"
        or ending.args
        or ending.keywords
    ):
        return None
    made = list(dict.fromkeys(name for each in statements for name in stored_names(each.node)))
    nodes = [node for each in statements for node in ast.walk(each.node)]
    read = {each.id for each in nodes if isinstance(each, ast.Name)} - set(made)
    batch = {each.name: each for each in twin.variables if each.name in read and each.shape[:1] == (strain.batch,)}
    cut_again = any(
        isinstance(each, ast.Subscript) and getattr(each.value, "id", "") in batch and isinstance(each.slice, ast.Name)
        for each in nodes
    )
    if not names_in(statements[0].node) & batch.keys() or cut_again or _reads_what_it_makes(statements):
        return None
    lines, last = range(statements[0].node.lineno, statements[-1].last_line + 1), statements[-1]
    near = (
        each for each in program.statements if each.function is last.function and each.source.file == last.source.file
    )
    later = {
        node.id
        for each in near
        for node in ast.walk(each.node)
        if isinstance(node, ast.Name) and node.lineno not in lines
    }
    seen = {each.name: each for each in backward.variables if each.dtype != MAPPING}
    results = {name: seen[name] for name in made if name in seen and (name in later or not seen[name].shape)}
    if later & set(made) - results.keys() or any(
        each.shape[:1] not in ((), (strain.batch,)) for each in results.values()
    ):
        return None
    taken = {name for each in program.statements for name in names_in(each.node)} | {
        each.root for each in strain.evidence.census.holdings
    }
    return Step(statements, ending.func.value, backward.reduction == "mean", batch, made, results, taken)  # type: ignore[attr-defined]


def _between(strain: Strain, call: Call, backward: Backward) -> list[Statement]:
    """Empty unless they follow one another in one block, and do nothing but compute."""
    program = strain.evidence.program
    first, last = program.at(*call.stack[-1]), program.at(*backward.stack[-1])
    if first is None or last is None or first.function is not last.function or first.source.file != last.source.file:
        return []
    block = [
        each for each in program.statements if each.parents == last.parents and each.source.file == last.source.file
    ]
    found = [each for each in block if first.node.lineno <= each.last_line and each.node.lineno <= last.node.lineno]
    inside = (
        node for each in found[:-1] if not _clears(each) for node in ast.walk(each.node) if isinstance(node, ast.stmt)
    )
    computes = all(
        isinstance(node, ast.With) or (isinstance(node, ast.Assign) and stored_names(node)) for node in inside
    )
    return found if found and computes and found[0].node.lineno <= first.node.lineno else []


def _reads_what_it_makes(statements: list[Statement]) -> bool:
    """As with a hidden state, or `x = x.cuda()`. The second part would get the first one's."""
    assignments = [node for each in statements for node in ast.walk(each.node) if isinstance(node, ast.Assign)]
    pending = {name for each in assignments for name in stored_names(each)}
    for assignment in sorted(assignments, key=lambda each: each.lineno):
        if names_in(assignment.value) & pending - set(stored_names(assignment.value)):
            return True
        pending -= set(stored_names(assignment))
    return False


def _clears(statement: Statement) -> bool:
    call = getattr(statement.node, "value", None)
    return isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "zero_grad"


def _cut(node: ast.AST, cuts: dict[str, str]) -> str:
    class Cut(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.AST:
            return ast.parse(cuts[name.id], mode="eval").body if name.id in cuts else name

    return ast.unparse(Cut().visit(ast.parse(ast.unparse(node))))
