"""Each section of docs/findings.md: the code before gets the quoted finding, and the code after does not.

A comment under the heading says what a section needs: `gpus`, `quirks`, `foreign` (what another process holds on
them), `needs` (a library), `raises` (the error of the code before) and `after: note` (the fixed code may keep the
finding as a note).
"""

import os
import re
import sysconfig
from dataclasses import dataclass

import pytest

from tests.machine import ROOT
from tests.notebook import findings


@dataclass
class Section:
    code: str
    settings: dict
    quote: str
    earlier: list
    before: str
    after: str


def blocks(text):
    """Without the first line where that is a caption, so that the quoted line numbers hold."""
    return re.findall(r"^```python\n(?:# .*\n)?((?s:.*?))^```", text, re.M)


def sections():
    introduction, *parts = (ROOT / "docs/findings.md").read_text().split("\n## ")
    for text in (each for each in parts if each.startswith("`")):
        comment = re.search(r"<!-- (.*) -->", text)
        settings = dict(each.split(": ") for each in comment[1].split("; ")) if comment else {}
        quote = " ".join(re.findall(r"^> (.*)", text, re.M))
        *earlier, before, after = blocks(text)
        section = Section(text.split("`")[1], settings, quote, blocks(introduction) + earlier, before, after)
        marks = [pytest.mark.slow, pytest.mark.libraries] if "needs" in settings else []
        if "gpus" in settings:
            marks.append(pytest.mark.gpus(settings["gpus"], foreign=settings.get("foreign", "0")))
        yield pytest.param(section, id=section.code, marks=marks)


@pytest.fixture(params=list(sections()))
def section(request, nb, monkeypatch):
    if "needs" in request.param.settings:
        pytest.importorskip(request.param.settings["needs"])
    monkeypatch.setenv("STUBGPU_QUIRKS", request.param.settings.get("quirks", ""))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    for code in request.param.earlier:
        nb.run(code)
    return request.param


def without_sizes(text):
    """They vary with the machine and with PyTorch's version."""
    return re.sub(r"[\d,.]+ (?:[KMG]i)?B\b", "SIZE", text)


def test_the_code_before_gets_the_quoted_finding(nb, section):
    report = nb.measure(section.before, raises=section.settings.get("raises"))
    messages = [without_sizes(each["message"]) for each in findings(report, section.code)]
    assert section.quote and any(without_sizes(section.quote) in each for each in messages), report["findings"]


def test_the_code_after_does_not(nb, section):
    left = findings(nb.measure(section.after), section.code)
    assert not [each for each in left if each["severity"] != section.settings.get("after")]
