"""Reports as script-free HTML. Autoescaping keeps the user's source and names as text."""

import base64
import functools
import math
import re
from typing import Any

import jinja2
from markupsafe import Markup, escape

from gpumagic.display import outline, text, training_table
from gpumagic.display.chart import chart_of
from gpumagic.record.report import Record
from gpumagic.record.units import amount, percent, plural, size

_COLOURS = {
    "parameters": "#4c78c8",
    "gradients": "#e8893a",
    "optimizer": "#9a6fd0",
    "activations": "#2fa889",
    "temporaries": "#e3c044",
    "other": "#98a1ad",
    "tensors": "#4c78c8",
    "cache": "#93b4ea",
    "context": "#98a1ad",
    "others": "#e0607e",
    "driver": "#6b7280",
    "frozen": "#4c8ce6",
    "problem": "#e5484d",
}
_PIECE = re.compile(r"[^.,/(\[=]{0,20}[.,/(\[=]|.{1,20}", re.DOTALL)


def _breakable(code: str) -> Markup:
    """A long path or line may wrap after its punctuation, whatever styles are left."""
    words = re.split(r"(\S{20,})", code)
    return Markup().join(Markup("<wbr>").join(_PIECE.findall(word)) if i % 2 else word for i, word in enumerate(words))


def _image(drawing: str) -> str:
    """Grey reads on a light page and on a dark one."""
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="11" fill="#888">{drawing}</svg>'
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def with_code(prose: str) -> Markup:
    """What is between backticks becomes code, and a size stays on one line."""
    pieces = prose.split("`")
    pieces[::2] = [re.sub(r"(?<=\d) (?=[KMGT]?i?B\b)", "\N{NO-BREAK SPACE}", piece) for piece in pieces[::2]]
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if i % 2 else escape(piece) for i, piece in enumerate(pieces)
    )


def _percent(part: int | None, whole: int | None) -> str:
    """Rounded down, so that the parts of a bar never overflow it."""
    return f"{min(100, math.floor(10_000 * (part or 0) / whole) / 100)}%" if whole else "0%"


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("gpumagic.display")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"size": size, "amount": amount, "prose": with_code, "of": _percent, "plural": plural}
    templates.filters |= {"breakable": _breakable, "image": _image}
    templates.globals["colours"] = _COLOURS
    helpers = (chart_of, outline.gpu_parts, outline.chief_modules, text.holder_remark, percent)
    templates.globals |= {helper.__name__: helper for helper in helpers}
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def report_html(record: Record) -> str:
    return render(
        "report.html", outline=outline.Outline(record), record=record, training=training_table.rows(record.training)
    )


def standalone(body: str) -> str:
    return render("page.html", body=Markup(body))
