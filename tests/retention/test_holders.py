"""`%gpuwho`, `%gpufree`, and the safety of looking."""

import gc
import os
import threading

import pytest
import torch

import gpumagic
from gpumagic.retention import autograd_graphs
from gpumagic.retention.roots import Root
from gpumagic.retention.take_census import take_census
from tests.notebook import MLP, MiB, findings

MAKE = (
    "import collections, dataclasses, functools, types, weakref\ndef make():\n    return torch.ones(2**18, "
    "device=DEVICE)\n"
)


def held(nb, device="cpu"):
    nb.run("%gpuwho -q -v held")
    return {holder.path: holder.bytes for holder in nb.ns.pop("held") if holder.device == device}


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("x = [{'a': (make(),)}]", "x"),
        ("x = {'train': [], 'val': [make()]}", "x['val']"),
        ("x = {make(): 1}", "x"),
        ("x = {frozenset([make()])}", "x"),
        ("x = collections.deque([make()])", "x"),
        ("x = collections.namedtuple('P', 'a')(make())", "x"),
        ("x = types.SimpleNamespace(a=types.SimpleNamespace(b=make()))", "x.a.b"),
        ("class C:\n    __slots__ = ('a', 'unset')\nx = C()\nx.a = make()", "x.a"),
        ("class C:\n    shared = [make()]", "C.shared"),
        ("x = type('C', (), {'shared': make()})()", "C.shared"),
        ("x = (lambda t: lambda: t)(make())", "x"),
        ("def x(a=make()): pass", "x"),
        ("def x(*, a=make()): pass", "x"),
        ("x = functools.partial(print, make())", "x"),
        ("x = functools.cache(make)\nx();", "x"),
        ("x = iter([make()])", "x"),
        ("def g():\n    t = make()\n    yield\nx = g()\nnext(x)", "x"),
        ("x = types.SimpleNamespace(a=make()).__repr__", "x"),
        ("x = nn.ReLU()\nx.register_forward_hook(lambda *a, t=make(): None);", "x._forward_hooks"),
        (
            "x = nn.Sequential(*[nn.ReLU() for _ in range(4)])\nfor m in x: m.kept = torch.ones(2**16, "
            "device=DEVICE)\ndel m",
            "x[...].kept",
        ),
        ("x = torch.empty(0)\nx.extra = make()", "x"),
        ("x = make().untyped_storage()", "x"),
        ("import numpy\nx = numpy.empty(2, dtype=object)\nx[0] = make()", "x"),
        ("import pandas\nx = pandas.DataFrame({'a': [[make()]]})", "x"),
        ("def f():\n    t = make()\n    1 / 0\ntry:\n    f()\nexcept Exception as error:\n    x = error", "x"),
        ("import queue\nx = queue.Queue()\nx.put(make())", "x.queue"),
        ("import threading\nx = threading.local()\nx.a = make()", "x"),
        ("x = weakref.WeakKeyDictionary({make: make()})", "x.data"),
        ("make()", "Out"),
        ("x = [make()]\nx.append(x)\ndel x", "(garbage cycles)"),
        ("import json\njson.hidden = make()", "(unreachable)"),
    ],
)
def test_what_holds_a_tensor_is_named(nb, device, monkeypatch, code, path):
    gc.disable()
    monkeypatch.setattr("json.hidden", None, raising=False)  # So that it is removed afterwards.
    nb.run(MAKE + code)
    assert held(nb, device).get(path) == MiB, held(nb, device)


def test_models_gradients_and_optimizer_state_add_up_and_share_nothing(nb, device):
    nb.run(MLP + "train_step()\nalias, layer, view = model, model[2], model[2].weight.data[:1]")
    sizes = held(nb, device)
    assert sizes["model"] == sizes["model.**.grad"] >= 4 * sum(p.numel() for p in nb.ns["model"].parameters())
    assert abs(sizes["optimizer.state[...]"] - 2 * sizes["model"]) <= 24
    assert not {"alias", "layer", "view"} & set(sizes)
    assert sum(sizes.values()) == (
        torch.cuda.memory_allocated() if device != "cpu" else nb.measure("")["devices"]["cpu"]["start"]
    )
    assert nb.value("[each.bytes for each in gpumagic.holders()]") == sorted(
        nb.value("[h.bytes for h in gpumagic.holders()]"), reverse=True
    )


def test_a_graphs_bytes_are_listed_under_its_tensor(nb, device):
    nb.run("w = torch.ones(2**18, requires_grad=True, device=DEVICE)\nloss = w.exp().exp().sum()")
    loss = next(each for each in nb.value("gpumagic.holders()") if each.path == "loss")
    assert loss.graph_bytes == 2 * MiB < loss.bytes
    assert "2.0 MiB through graphs" in nb.text("%gpuwho")


def test_sparse_meta_and_lazy_tensors(nb):
    nb.run("sparse = torch.eye(1024).to_sparse()\nghost = torch.ones(2**30, device='meta')\nlazy = nn.LazyLinear(4)")
    assert held(nb) == {"sparse": 1024 * 20}


def test_the_users_code_never_runs(nb):
    nb.run("""
    calls = []
    def trap(name):
        def method(*args, **kwargs):
            if armed: calls.append(name)
            raise AttributeError(name)
        return method
    armed = False
    names = [f"__{name}__" for name in "getattr iter len getitem repr str bool eq".split()] + ["items", "values"]
    traps = {name: trap(name) for name in names} | {"__class__": property(trap("class")), "__hash__": object.__hash__}
    class Meta(type):
        def __getattribute__(cls, name):
            if armed: calls.append(name)
            return type.__getattribute__(cls, name)
        def __hash__(cls):
            if armed: calls.append("hash")
            return 1
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            if armed: calls.append("function")
            return super().__torch_function__(*args, **kwargs)
    things = [Meta("T", (base,), traps | {"prop": property(trap("prop"))})() for base in (object, list, dict, set)]
    for thing in things:
        thing.kept = torch.ones(2**16).as_subclass(Loud)
    many = things * 40
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], trap("unpack")):
        packed = torch.ones(2**18, requires_grad=True).exp().sum()
    del thing
    armed = True
    """)
    sizes = held(nb)
    nb.measure("pass")
    assert nb.ns["calls"] == []
    assert sizes.get("things", sizes.get("many")) == MiB
    assert sizes["packed"] == 2 * MiB + 4


def test_past_the_limit_the_list_says_it_is_partial_and_still_adds_up():
    tensors = [torch.ones(256) for _ in range(200)]
    census = take_census([Root("tensors", tensors)], {}, limit=50)
    assert "partial" in census.gaps[0]
    assert census.total("cpu") >= 200 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("can_fork", [pytest.param(True, marks=pytest.mark.posix), False])
def test_a_long_chain_can_be_deleted_after_many_looks(nb, monkeypatch, can_fork):
    if not can_fork:
        monkeypatch.setattr("gpumagic.retention.forked.CAN_FORK", False)
    nb.run("w = torch.ones(1, requires_grad=True)\ntotal = w * 1\nparts = []")
    for _ in range(8):
        report = nb.measure("for _ in range(2400):\n    total = total + w\n    parts.append(total)", gaps=not can_fork)
    assert any("too long to follow" in gap for gap in report["gaps"]) != can_fork
    assert findings(report, "graph-retained")[0]["holder"] in ("total", "parts")
    # A small stack shows the overflow at a length that a test can afford.
    threading.stack_size(2**20)
    doomed = [nb.ns.pop("parts"), nb.ns.pop("total")]
    thread = threading.Thread(target=doomed.clear)
    thread.start()
    thread.join()
    assert not autograd_graphs._long_graphs


@pytest.mark.posix
def test_many_short_graphs_need_no_fork(nb, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("It forked."))
    nb.run("w = torch.ones(1, requires_grad=True)\nkept = []")
    for _ in range(3):
        report = nb.measure("for _ in range(1500):\n    kept.append(w.exp().exp().exp())")
    assert "4,500 passes" in findings(report, "graph-retained")[0]["message"]


def test_free_releases_the_traceback_outputs_garbage_and_cache(nb, device):
    gc.disable()
    nb.run(
        MAKE + "def fail():\n    t = make()\n    1 / 0\nmine = make()\ncycle = [make()]\ncycle.append(cycle)\ndel cycle"
    )
    plain = nb.attempt("'text'").execution_count
    nb.run("make()")
    nb.run("{'a': make()}")
    nb.attempt("fail()")
    assert f"Freed 4.0 MiB on {device}" in nb.text("%gpufree -v freed")
    assert nb.ns["freed"].tensors == {device: 4 * MiB}
    assert held(nb, device) == {"mine": MiB}
    assert nb.ns["Out"] == {plain: "text"}
    assert nb.run("6 * 7") == nb.ns["_"] == 42
    assert device == "cpu" or torch.cuda.memory_reserved() == 2 * MiB


def test_free_deletes_only_what_is_named_and_says_who_else_holds_it(nb, device):
    nb.run(MLP + "optimizer.step()")
    assert "still held by `optimizer.param_groups`. Run `%gpufree optimizer` too" in nb.text("%gpufree model")
    assert "model" not in nb.ns
    assert nb.value("gpumagic.free('optimizer').tensors")[device] > MiB


@pytest.mark.parametrize(
    ("name", "words"),
    [("modle", "Did you mean `model`"), ("model.weight", "no holder `model.weight`"), ("In", "no variable")],
)
def test_an_unknown_name_is_an_error_before_anything_is_released(nb, name, words):
    nb.run(MLP + "torch.ones(8)")
    assert words in nb.refusal(f"%gpufree optimizer {name}")
    assert "optimizer" in nb.ns
    assert nb.ns["Out"]


def test_outside_a_notebook_the_callers_variables_are_the_roots():
    local = torch.ones(2**18)
    assert ("local", local.nbytes) in [(holder.path, holder.bytes) for holder in gpumagic.holders()]
    with pytest.raises(TypeError, match="names of variables"):
        gpumagic.free(local)


HOLDERS = """
import dataclasses, functools, numpy as np
new = lambda: torch.ones(2**18, device=DEVICE)
class Trainer:
    history = [new()]
    @staticmethod
    @functools.cache
    def table(n): return new()
@dataclasses.dataclass(frozen=True)
class Best:
    weights: object
trainer, best, logs = Trainer(), Best(new()), {"train, first": [new(), new()], "last": new()}
trainer.cache, trainer.last = {1: new(), 2: new()}, new()
trainer.pair, trainer.arrays = (new(), new()), [np.ones(2**18)]
Trainer.table(1)
model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(3)]).to(DEVICE)
for layer in model:
    layer.seen = new()
del layer
opt = torch.optim.Adam(model.parameters())
model(torch.ones(512, device=DEVICE)).sum().backward()
opt.step()
def fail(local): raise ValueError
new()
"""


def test_free_accepts_every_holder_that_is_listed(nb, device):
    nb.run(HOLDERS)
    nb.attempt("fail(new())")

    def listed():
        found = nb.value("gpumagic.holders()")
        return {each.path for each in (*found, *found.host_holders) if each.bytes >= MiB} - {"model", "(unreachable)"}

    paths = listed()
    assert paths >= {"sys.last_traceback", "Out", "opt.state[...]", "model.**.grad", "trainer.cache", "model[...].seen"}
    for path in sorted(paths, reverse=True):
        nb.run(f"%gpufree {path} (garbage cycles)")
        assert path not in listed()
    nb.run("trainer.cache[3] = 1\nmodel(torch.ones(512, device=DEVICE)).sum().backward()\nopt.step()")
    assert "Release all of `opt`" in nb.refusal("%gpufree opt.param_groups")


@pytest.mark.gpus("8GiB", foreign="3GiB")
def test_a_gpu_that_the_cache_and_a_neighbour_fill(nb):
    nb.run("torch.empty(2**30, device='cuda');")
    assert all(each in nb.text("%gpuwho") for each in ("cache 4.0 GiB", "Process 3999001 holds 3.0 GiB", "`%gpufree`"))
    assert nb.text("%gpufree").startswith("4.0 GiB of cache on cuda:0 went back")


def test_an_object_of_a_compiled_class_without_attributes_hides_nothing(nb):
    """mypy is compiled with mypyc, in whose classes `__dict__` is a slot that may be empty."""
    kind = pytest.importorskip("mypy.strconv").StrConv
    nb.ns["compiled"] = kind(options=pytest.importorskip("mypy.options").Options())
    assert not hasattr(nb.ns["compiled"], "__dict__")
    assert [each["path"] for each in nb.measure("kept = torch.ones(2**20)")["holders"]] == ["kept"]


@pytest.mark.gpus
def test_gpufree_releases_a_graph_that_holds_its_own_tensor(nb):
    nb.run("""
    x = torch.ones(1024, 1024, device="cuda", requires_grad=True)
    def updated():
        p = torch.eye(1024, device="cuda")
        for _ in range(3):
            p.sub_((p @ x).sin())
        return p
    kept = updated()
    """)
    before = nb.value("torch.cuda.memory_allocated()")
    nb.run("dropped = updated()\ndropped = None")
    assert nb.value("torch.cuda.memory_allocated()") > before
    nb.run("%gpufree -q")
    assert nb.value("torch.cuda.memory_allocated()") == before and nb.value("kept.grad_fn is not None")
