import re

import pytest

from tests.casebook import RETENTION, cases, follow, measure
from tests.notebook import findings, problems

LEAKS = [case.param() for case in cases("leaks")]


def retention(report):
    return [each for each in report["findings"] if each["code"] in RETENTION]


@pytest.mark.parametrize("case", LEAKS)
def test_a_leak_is_named_and_sized_and_the_suggested_edit_ends_it(nb, device, case):
    cells, first_number = case.of("leaky"), nb.shell.execution_count
    first = retention(measure(nb, cells))[:2]
    named = [each for each in first if re.search(case.header["holder"], each["holder"])]
    assert named, first
    finding = named[0]
    if "small" in case.header:
        assert (finding["severity"], finding["code"]) == ("note", "graph-retained")
    elif finding["code"] != "garbage-cycles":
        assert 0.6 <= finding["bytes"] / int(case.header["retained"]) <= 2.2, finding
    if case.header["kind"] == "graph" and "small" not in case.header:
        assert finding["severity"] == "problem"

    if fixed := follow(finding["fix"], cells, first_number):
        nb.run("%reset -f\nimport gc; gc.collect();")
        nb.ns["DEVICE"] = device
        again = [each for each in retention(measure(nb, fixed)) if each["device"] == finding["device"]]
        assert not [
            each for each in again if each["holder"] == finding["holder"] and each["bytes"] > finding["bytes"] / 2
        ]


@pytest.mark.parametrize("case", LEAKS)
def test_a_fixed_leak_is_no_problem(nb, device, case):
    assert not problems(measure(nb, case.of("fixed")))


@pytest.mark.parametrize("case", [case.param() for case in cases("healthy")])
def test_a_healthy_cell_raises_no_alarm(nb, device, case):
    report = measure(nb, case.of("healthy"))
    assert not problems(report)
    assert not retention(report)


@pytest.mark.parametrize("case", [case.param() for case in cases("scenarios")])
def test_a_scenario_is_explained(nb, case):
    report = measure(nb, case.of("faulty"), raises=case.header.get("raises"))
    for code in case.header["expect"].split():
        assert findings(report, code), report["findings"]
    words = " ".join(f"{each['message']} {each['fix']}" for each in report["findings"])
    assert all(word in words for word in case.header.get("mentions", "").split()), words
    assert not any(
        word in " ".join(each["fix"] for each in report["findings"])
        for word in case.header.get("avoids", "").split(",")
        if word
    )


@pytest.mark.parametrize("case", [case.param() for case in cases("scenarios") if "fixed_by" not in case.header])
def test_the_first_suggestion_makes_a_scenario_run(nb, case):
    cells, first_number = case.of("faulty"), nb.shell.execution_count
    fix = measure(nb, cells, raises=case.header.get("raises"))["findings"][0]["fix"]
    if smaller := re.match(r"Cut the batch to (\d+)%", fix):
        batch = re.search(r"randn\(([\d_]+)", cells[-1])[1]
        fixed = [*cells[:-1], cells[-1].replace(batch, str(int(batch) * int(smaller[1]) // 100))]
    else:
        fixed = follow(fix, cells, first_number)
    assert fixed, fix
    nb.run("%gpufree\n%reset -f\n%gpufree")
    assert not problems(measure(nb, fixed))
