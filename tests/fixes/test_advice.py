"""Each case through the user's whole loop: it fails, it is measured, it is fixed, and the fixed cell runs."""

import re

import pytest

from tests.casebook import cases, fixed_cells, training_seen

CASES = pytest.mark.parametrize("case", [case.param() for case in cases("advice")])


@pytest.mark.slow
@pytest.mark.usefixtures("warm_child")
@CASES
def test_the_cause_is_named_and_the_fixed_cell_runs(nb, case):
    *setup, cell = case.of("faulty")
    for code in setup:
        nb.run(code)
    if raises := case.header.get("raises"):
        nb.attempt(cell)
    found = nb.measure(cell, raises=raises)["findings"]
    words = " ".join(f"{each['message']} {each['fix']}" for each in found[:3])
    assert all(re.search(each, words, re.I) for each in case.header["mentions"].split()), words
    assert not any(re.search(each, words, re.I) for each in case.header.get("never", "").split()), words
    if "first" in case.header:
        nb.run(fixed_cells(nb, [cell], found[0]["changes"][0])[0])
        assert nb.value(case.header["first"])
    if "after" in case.header:
        nb.run("%gpufix -q -v fix --time-limit 200")
        assert nb.ns["fix"].changes and nb.ns["fix"].fits == (True if "gpus" in case.header else None)
        with training_seen(values=False) as (_, steps):
            nb.run(nb.ns["fix"].cell)
        nb.run(f"STEPS = {len(steps)}\nassert {case.header['after']}")
