"""Write each magic's options into the manual, from its parser. Usage: python -m scripts.option_docs"""

import re
from pathlib import Path

from gpumagic.magics import freezing, gpufix, gpumem, gpuwatch, gpuwho_gpufree, offload_recompute, simulating

PAGE = Path(__file__).parents[1] / "docs/magics.md"
PARSERS = (gpumem.PARSER, gpufix.PARSER, simulating.FIT, gpuwho_gpufree.WHO, gpuwho_gpufree.FREE, gpuwatch.WATCH)
PARSERS += (freezing.FREEZE, freezing.UNFREEZE, offload_recompute.OFFLOAD, offload_recompute.RECOMPUTE)


def table(parser):
    rows = ["| option | meaning |", "| --- | --- |"]
    for action in parser._actions:
        name = " ".join(filter(None, [*action.option_strings[:1], action.metavar])).replace("|", r"\|")
        rows.append(f"| `{name}` | {action.help.replace('%%', '%').replace('*', chr(92) + '*')} |")
    return "\n".join(rows)


def refreshed():
    tables = {parser.prog: table(parser) for parser in PARSERS}
    pattern = r"<!-- options of (\S+) -->\n(?:\|.*\n)*"
    return re.sub(pattern, lambda found: f"<!-- options of {found[1]} -->\n{tables[found[1]]}\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(refreshed())
