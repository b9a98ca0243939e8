"""Read the files in `cases/`, and carry out a report's changes."""

import re
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpumagic.fixes.patching import patched
from gpumagic.magics.notebook import Notebook
from gpumagic.record.changes import Change
from gpumagic.record.codec import decode

FOLDER = Path(__file__).parent / "cases"
RETENTION = {"graph-retained", "tensors-retained", "garbage-cycles", "unused-gradients"}


@dataclass
class Case:
    folder: str
    name: str
    header: dict
    cells: list

    def of(self, variant):
        """The last is the one to measure."""
        for library in self.header.get("needs", "").split():
            pytest.importorskip(library)
        return [code.strip("\n") for name, code in self.cells if name in ("setup", variant)]

    def marks(self):
        marks = [pytest.mark.slow, pytest.mark.libraries] if "needs" in self.header else []
        if any("save_pretrained" in code for _, code in self.cells):  # The simulation must be the first to import that.
            marks.append(pytest.mark.fresh_imports)
        if "gpus" in self.header:
            marks.append(pytest.mark.gpus(self.header["gpus"], foreign=self.header.get("foreign", "0")))
        return marks

    def param(self):
        return pytest.param(self, id=self.name, marks=self.marks())


def cases(folder):
    found = []
    for path in sorted((FOLDER / folder).glob("*.py")):
        head, *rest = re.split(r"^# %% (\w+)\n", path.read_text(), flags=re.M)
        header = dict(re.findall(r"^# (\w+): (.*)$", head, flags=re.M))
        found.append(Case(folder, path.stem, header, list(zip(rest[::2], rest[1::2], strict=True))))
    return found


def retention(report):
    return [each for each in report["findings"] if each["code"] in RETENTION]


def checked_leak(case, report, device):
    """The finding that names the case's leak, once it is seen to be as the header says."""
    first = retention(report)[:2]
    named = [each for each in first if re.search(case.header["holder"], each["holder"])]
    assert named, first
    finding = named[0]
    if "small" in case.header:
        assert (finding["severity"], finding["code"]) == ("note", "graph-retained"), finding
    elif finding["code"] != "garbage-cycles":
        assert 0.6 <= finding["bytes"] / int(case.header["retained"]) <= 2.2, finding
    if case.header["kind"] == "graph" and "small" not in case.header:
        assert finding["severity"] == "problem", finding
    # Where only the user can decide what to keep, the case says so.
    assert bool(finding["changes"]) != (device.partition(":")[0] in case.header.get("no_edit_on", "")), finding["fix"]
    return finding


def measure(nb, cells, flags="", raises=None):
    for code in cells[:-1]:
        nb.attempt(code)
    return nb.measure(cells[-1], flags, raises)


def fixed_cells(nb, cells, change):
    """The cells, with a change from the last report carried out on the last of them."""
    record = nb.ns["measured"]._record
    change = decode(Change, change) if isinstance(change, dict) else change
    version = patched(record.cell, change.edits, Notebook(nb.shell).read)
    assert version and not version.files, change
    return [*cells[:-1], version.source]


def afresh(nb):
    """As after a restart, and with the same random numbers."""
    device = nb.ns["DEVICE"]
    nb.run("%gpufree -q\n%reset -f\n%gpufree -q\nimport random, torch\nrandom.seed(0), torch.manual_seed(0);")
    nb.ns["DEVICE"] = device


@contextmanager
def training_seen(values=True):
    """Every loss that a backward pass starts from, and a checksum of the weights after every step."""
    losses, weights, backward = [], [], torch.Tensor.backward

    def note_loss(loss, *args, **kwargs):
        losses.append(float(loss.detach().sum()))
        return backward(loss, *args, **kwargs)

    def note_weights(optimizer, *_):
        weights.append(
            [zlib.crc32(each.detach().cpu().numpy()) for each in optimizer.param_groups[0]["params"] if values]
        )

    torch.Tensor.backward, handle = note_loss, register_optimizer_step_post_hook(note_weights)
    try:
        yield losses, weights
    finally:
        torch.Tensor.backward = backward
        handle.remove()
