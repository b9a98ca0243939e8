"""The few changes that alter the arithmetic and give the same results, apart from rounding and dropout's masks.

Each has a test of values in `tests/fixes/test_equivalences.py`. A change counts as one of them only by its code: with
that code switched off, the cell must give exactly the results that it gave before.
"""

import re
from typing import NamedTuple

from gpumagic.fixes.patching import Patched


class Equivalence(NamedTuple):
    pattern: str
    switched_off: str


EQUIVALENCES = {
    # The wrapper refuses a module whose rows affect each other.
    "rows in pieces": Equivalence(r"(recompute\b.*?)(?: --rows \d+|, rows=\d+)", r"\1"),
    "a module or an optimizer's state on the CPU": Equivalence(
        r"(?m)^(\s*)(?:%offload -q |gpumagic\.offload\()(?!.*(?:saved|idle)).*$", r"\1pass"
    ),
    "fused attention": Equivalence(r'(attn_implementation[=(])"sdpa"', r'\1"eager"'),
    "attention without its weights": Equivalence(r"need_weights=False", "need_weights=True"),
    "one weight at a time": Equivalence(r'(foreach=|\["foreach"\] = )False', r"\1None"),
    "the loss in pieces": Equivalence(r"^(\s*).*recompute\b.*(?: --logits \d+|, logits=\d+\))$", r"\1pass"),
    "predictions gathered on the CPU": Equivalence(r"(eval_accumulation_steps ?= ?)\d+", r"\1None"),
    "prompts in parts": Equivalence(r"(?<!def )in_parts\((.*?), \d+, \d+\)", r"\1"),
    "images one at a time": Equivalence(r"(?m)^(\s*).*\.enable_slicing\(\)$", r"\1pass"),
    "a line in pieces": Equivalence(r"gpumagic\.chunked\.rows\(", "(lambda f, *a, pieces: f(*a))("),
    "a sum in pieces": Equivalence(r"gpumagic\.chunked\.add_\(", "(lambda a, b, **k: a.add_(b.to(a.device), **k))("),
    "an operation in pieces": Equivalence(r"gpumagic\.chunked\.apply_\(", "(lambda f, a, b: f(a, b.to(a.device)))("),
}


def switched_off(before: Patched, after: Patched) -> Patched | None:
    """`after`, with every equivalence in its new lines switched off. None if those lines have none."""
    old = {line.strip() for lines in (before.lines, *before.files.values()) for line in lines}

    def off(lines: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(line if line.strip() in old else _off(line) for line in lines)

    version = Patched(off(after.lines), {file: off(lines) for file, lines in after.files.items()}, after.arguments)
    return None if version == after else version


def _off(line: str) -> str:
    for equivalence in EQUIVALENCES.values():
        line = re.sub(equivalence.pattern, equivalence.switched_off, line)
    return line
