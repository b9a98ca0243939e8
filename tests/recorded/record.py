"""Run each case, and store what the finders get. Do so after a change to a case, or to what is captured.

python -m pytest -n auto tests/recorded/record.py
"""

import pytest

from gpumagic.api import measuring
from tests.casebook import cases
from tests.recorded import store

ON_ANY_DEVICE = ("leaks", "healthy")


def _marks(case):
    return [*case.marks(), *([pytest.mark.gpus] if case.folder in ON_ANY_DEVICE else [])]


RUNS = [
    pytest.param(case, variant, id=f"{folder}.{case.name}.{variant}", marks=_marks(case))
    for folder, variants in store.VARIANTS.items()
    for case in cases(folder)
    for variant in variants
    if variant in dict(case.cells)
]


@pytest.mark.parametrize(("case", "variant"), RUNS)
def test_record(nb, monkeypatch, case, variant):
    given, diagnose = [], measuring.diagnose
    monkeypatch.setattr(measuring, "diagnose", lambda *args: given.append(args[:2]) or diagnose(*args))
    nb.ns["DEVICE"] = "cuda:0" if case.folder in ON_ANY_DEVICE else "cpu"
    *setup, cell = case.of(variant)
    raises = case.header.get("raises") if variant == "faulty" else None
    for code in setup:
        nb.attempt(code)
    if raises and case.folder == "advice":
        nb.attempt(cell)
    report = nb.measure(cell, raises=raises)
    store.save(case, variant, *given[-1])
    assert [each["code"] for each in store.replayed(case, variant)["findings"]] == [
        each["code"] for each in report["findings"]
    ]
