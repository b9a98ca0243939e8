import json
import pickle
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.cuda import _memory_viz

from gpumagic import Report
from gpumagic.record.files import LARGEST_FILE
from tests.machine import ROOT
from tests.notebook import MLP

SAVED = sorted((ROOT / "tests/saved").glob("*.json"))
LOOP = "losses = []\nfor _ in range(6):\n    train_step()\n    losses.append(model(get_batch()[0]).sum())"


def test_json_round_trip(nb, device):
    nb.run(MLP + "name = 'my run'")
    report = nb.measure(LOOP + "\nimport os; os.chdir('..')", "--save '{name}.json'")
    loaded = Report.load(next(Path().glob("*/my run.json")))
    assert loaded.to_dict() == report == json.loads(json.dumps(report))
    assert (repr(loaded), loaded._repr_html_()) == (repr(nb.ns["measured"]), nb.ns["measured"]._repr_html_())
    with pytest.raises(ValueError, match="Run the cell again"):
        loaded.save("again.pickle")


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_reports_of_every_released_format_open_whole(path):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        return all(within(*pair) for pair in zip(old, new, strict=True)) if isinstance(old, list) else old == new

    report = Report.load(path)
    assert within(json.loads(path.read_text()), report.to_dict())
    assert "cuda:0" in report._repr_html_()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_opens(tmp_path, encoding):
    data = json.loads(SAVED[0].read_text())
    (tmp_path / "r.json").write_bytes(
        json.dumps(data, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    assert Report.load(tmp_path / "r.json").to_dict() == Report.load(SAVED[0]).to_dict()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:500], "not valid JSON"),
        (lambda text: "[1]", "not a gpumagic report"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "too new"),
        (
            lambda text: re.sub(r'"peak": \d+', '"peak": "high"', text),
            r"devices\['cuda:0'\].peak should be a whole number",
        ),
        (lambda text: re.sub(r'"peak": \d+', '"peak": 1', text), "do not add up"),
        (lambda text: text.replace('"holders"', '"other"'), "holders is missing"),
        (lambda text: text + " " * LARGEST_FILE, "at most 32.0 MiB"),
        (lambda text: "<!doctype html>", "cannot be read back"),
    ],
)
def test_a_bad_file_gets_a_message_that_says_which(tmp_path, spoil, words):
    (tmp_path / "r.json").write_text(spoil(SAVED[0].read_text()))
    with pytest.raises(ValueError, match=words):
        Report.load(tmp_path / "r.json")


@pytest.mark.parametrize("path", [each for each in SAVED if "compared" not in each.name], ids=lambda path: path.stem)
def test_every_field_that_is_emptied_or_huge_is_refused_or_displays(tmp_path, path):
    def places(value):
        keys = value if isinstance(value, dict) else range(min(1, len(value))) if isinstance(value, list) else ()
        for key in keys:
            yield value, key
            yield from places(value[key])

    report = json.loads(path.read_text())
    for device in report["devices"].values():
        del device["timeline"]["detail"][3:], device["modules"][3:], device["lines"][3:]
    for parent, key in list(places(report)):
        kept = parent[key]
        for parent[key] in (None, 2**62) if isinstance(kept, int) else (None, type(kept)()):
            (tmp_path / "r.json").write_text(json.dumps(report))
            try:
                loaded = Report.load(tmp_path / "r.json")
            except ValueError as error:
                assert "r.json is" in str(error)
            else:
                assert repr(loaded) and loaded._repr_html_()
        parent[key] = kept


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "r.pickle").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="cannot be read back"):
        Report.load(tmp_path / "r.pickle")
    assert not (tmp_path / "ran").exists()


@given(st.data())
def test_any_changed_value_is_refused_or_displays(tmp_path_factory, data):
    report = json.loads(data.draw(st.sampled_from(SAVED)).read_text())
    parent, key = None, None
    value = report
    while isinstance(value, dict | list) and value and (parent is None or data.draw(st.integers(0, 5))):
        parent, key = value, data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = parent[key]
    parent[key] = data.draw(st.sampled_from([None, 0, -1, 2**62, 1.5, "<b>", [], {}, True]))
    path = tmp_path_factory.mktemp("changed") / "r.json"
    path.write_text(json.dumps(report))
    try:
        loaded = Report.load(path)
    except ValueError as error:
        assert "r.json is" in str(error)
    else:
        assert repr(loaded)
        assert "<b><b>" not in loaded._repr_html_()


def test_html_is_standalone_script_free_and_keeps_the_users_text_as_text(nb, device):
    nb.run(MLP + "evil = '<img src=x onerror=alert(1)>'\ntable = {evil: []}")
    nb.run("Odd = type('<script>', (nn.Linear,), {})\nmodel[4] = Odd(512, 10, device=DEVICE)")
    code = (
        "for _ in range(4):\n    table[evil].append(model(get_batch()[0]))  # </span><script>\nraise ValueError(evil)"
    )
    nb.measure(code, "--save r.html", raises="ValueError")
    page, tags = Path("r.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *(name for name, _ in attributes)])
    parser.feed(page)
    assert page.startswith("<!doctype html>")
    assert "img" in tags and "svg" not in tags
    assert not {"script", "link", "href", "onerror"} & set(tags)
    assert tags.count("img") == tags.count("src") == page.count('src="data:image/svg+xml;') == 2
    assert "&lt;script&gt;" in page


def test_the_pickle_opens_in_pytorchs_viewer(nb, device):
    nb.run(MLP)
    entry = nb.measure(LOOP, "--save r.pickle")["devices"][device]
    snapshot = pickle.loads(Path("r.pickle").read_bytes())
    changes = [
        each["size"] * {"alloc": 1, "free_completed": -1}.get(each["action"], 0)
        for each in snapshot["device_traces"][0]
    ]
    levels = [entry["start"]]
    for change in changes:
        levels.append(levels[-1] + change)
    assert max(levels) == entry["fullest_seen"]["bytes"]
    assert "MemoryViz" in _memory_viz.trace_plot(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "optimizer.step()" in _memory_viz.memory(snapshot, format_flamegraph=lambda lines: lines)
