"""What a report says in its headline and its sizes, and how it reads without styles."""

import re

import pytest

from gpumagic.record.units import GiB, MiB, percent, request_in_words
from tests.notebook import findings


@pytest.mark.gpus
def test_a_gpu_that_was_used_is_the_headline_even_without_a_rise(nb):
    nb.run("x = torch.empty(2**29, device='cuda')")
    assert nb.text("%%gpumem\ndel x\nx = torch.empty(2**29, device='cuda')\ny = torch.ones(2**20)").startswith(
        "Peak 2.0 GiB"
    )
    assert "2.0 GiB already on cuda:0" in nb.text("%%gpumem\nx.add_(1)\nz = torch.ones(28)")
    assert " on cpu" in nb.text("%%gpumem\nz = torch.ones(2**22)").partition(" above")[0]


@pytest.mark.gpus(count=4)
def test_a_note_about_every_replica_is_given_once(nb):
    nb.run("model = nn.DataParallel(nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 50000), nn.LogSoftmax(1))).cuda()")
    (note,) = findings(nb.measure("model(torch.ones(4096, 9).cuda()).sum().backward()"), "dominant-module")
    assert note["device"] == "cuda:0" and all(f"cuda:{each} (" in note["message"] for each in (1, 2, 3))


def test_sizes_that_differ_never_read_the_same():
    assert request_in_words(int(1.72 * GiB), int(1.68 * GiB)) == "1.72 GiB with 1.68 GiB free"
    assert request_in_words(3 * MiB, 4 * MiB).endswith("takes memory in larger blocks")
    assert [percent(*each) for each in ((996, 1000), (1, 1), (0, 5), (3, 10**6))] == ["99.6%", "100%", "0%", "0.0003%"]


def test_each_size_is_in_the_row_of_its_line_and_long_lines_are_whole(nb):
    long = f"b = torch.ones(2**20)  # {'so_long.' * 60}$x$ the end"
    nb.run(f"%%gpumem\na = torch.ones(2**19)\n{long}")
    rows = [re.sub(r"<.*?>", "", each) for each in re.findall(r"<tr.*?</tr>", nb.shown[-1]["text/html"], re.S)]
    assert {"2.0 MiB2a = torch.ones(2**19)", f"4.0 MiB3{long}"} <= set(rows)
    assert "the end" in nb.text().partition("Lines, on")[2]


@pytest.mark.parametrize("magic", ["%%gpumem -v report", "%%gpumem -v report --on T4"])
@pytest.mark.usefixtures("warm_child")
def test_comments_may_stand_above_the_magic(nb, magic):
    device = "cuda:0" if "--on" in magic else "cpu"
    nb.run(f"# Training\n\n# (second try)\n{magic}\nx = torch.ones(2**20, device='{device}')")
    source = nb.ns["report"].devices[device].peak_source
    assert source.line == 5 and source.text.startswith("x = ")


@pytest.mark.slow
def test_a_comparison_claims_nothing_from_a_run_that_did_not_end(nb):
    nb.run("%%gpumem -q -v before --on 1GiB\nx = torch.ones(2**30, device='cuda')")
    nb.attempt("%%gpumem --vs before\nraise ValueError")
    assert "Gone" not in nb.text() and "%)" not in nb.text()


def test_gpufree_says_who_holds_the_rest(nb):
    nb.run("preds = [torch.ones(2**20), torch.ones(2**20)]\nbest = preds[0]")
    assert "`best`" in nb.text("%gpufree preds")
