"""Reports as script-free HTML. Autoescaping keeps the user's source and names as text."""

import functools
import re
from typing import Any

import jinja2
from markupsafe import Markup, escape

from gpumagic.display import outline, text
from gpumagic.display.chart import chart_of
from gpumagic.record.report import Record
from gpumagic.record.units import amount, plural, size


def with_code(prose: str) -> Markup:
    """What is between backticks becomes code, and a size stays on one line."""
    pieces = prose.split("`")
    pieces[::2] = [re.sub(r"(?<=\d) (?=[KMGT]?i?B\b)", "\N{NO-BREAK SPACE}", piece) for piece in pieces[::2]]
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if i % 2 else escape(piece) for i, piece in enumerate(pieces)
    )


def _percent(part: int | None, whole: int | None) -> str:
    return f"{min(100, 100 * (part or 0) / whole):.2f}%" if whole else "0%"


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("gpumagic.display")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"size": size, "amount": amount, "prose": with_code, "of": _percent, "plural": plural}
    helpers = (chart_of, outline.card_parts, outline.chief_modules, text.holder_remark)
    templates.globals |= {helper.__name__: helper for helper in helpers}
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def report_html(record: Record) -> str:
    return render("report.html", outline=outline.Outline(record), record=record)


def standalone(body: str) -> str:
    return render("page.html", body=Markup(body))
