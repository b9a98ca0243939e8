import os

import pytest
import torch

from gpumagic.internals import cuda
from tests.notebook import FOUR_PARTS, MLP, MiB, rise

GiB = 2**30
TRAIN = """
for step in range(5):
    optimizer.zero_grad()
    model(torch.randn(4096, 16, device="cuda")).mean().backward()
    optimizer.step()
"""


@pytest.mark.gpus(count=2)
def test_peaks_equal_the_counters_under_data_parallel(nb):
    nb.run(FOUR_PARTS + "model = nn.DataParallel(Net(700)).cuda()\noptimizer = torch.optim.Adam(model.parameters())")
    report = nb.measure(TRAIN)
    for gpu in range(2):
        device = report["devices"][f"cuda:{gpu}"]
        assert device["peak"] == torch.cuda.max_memory_allocated(gpu) == sum(device["at_peak"].values())
        assert device["reserved_peak"] == torch.cuda.max_memory_reserved(gpu)
        assert device["end"] == torch.cuda.memory_allocated(gpu)
        assert device["capacity"] == torch.cuda.get_device_properties(gpu).total_memory
        modules = {module["path"]: module["parts"] for module in device["modules"]}
        assert modules["model.module.a"]["activations"] > 0 < modules["model.module.a"]["parameters"]
        assert sum(each["bytes"] for each in report["holders"] if each["device"] == f"cuda:{gpu}") == device["end"]


@pytest.mark.gpus
@pytest.mark.parametrize("settings", ["", "max_split_size_mb:24", "roundup_power2_divisions:4"])
def test_replayed_blocks_match_the_allocator_to_the_byte(nb, monkeypatch, settings):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    torch.cuda.memory._set_allocator_settings(settings) if settings else None
    nb.run("import random\nrandom.seed(0)\nslots = [None] * 12")
    churn = """
    for _ in range(600):
        slots[random.randrange(12)] = torch.empty(int(2 ** random.uniform(5, 26)), dtype=torch.uint8, device="cuda")
    """
    nb.run(churn)
    device = nb.measure(churn)["devices"]["cuda:0"]
    assert sum(line["bytes"] for line in device["lines"]) == device["peak"]


@pytest.mark.gpus
@pytest.mark.parametrize(
    "reset", ["torch.cuda.reset_peak_memory_stats()", "early()", "torch.accelerator.reset_peak_memory_stats()"]
)
def test_a_reset_cannot_hide_a_peak(nb, reset):
    nb.run("from torch.cuda import reset_peak_memory_stats as early\ntorch.empty(2**28, device='cuda');")
    code = (
        f"torch.empty(2**22, device='cuda')\nseen = torch.cuda.max_memory_allocated()\n{reset}\nafter = "
        "torch.cuda.max_memory_allocated()"
    )
    assert nb.measure(code)["devices"]["cuda:0"]["peak"] == nb.ns["seen"] == 16 * MiB
    assert nb.ns["after"] == 0


@pytest.mark.gpus(count=2)
def test_cuda_is_not_initialised_and_the_cell_can_still_choose_gpus(nb):
    report = nb.measure("x = torch.ones(8)")
    assert not torch.cuda.is_initialized()
    assert list(report["devices"]) == ["cpu"]
    report = nb.measure("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\nx = torch.ones(2**20, device='cuda')")
    assert torch._C._cuda_getDeviceCount() == 1
    device = report["devices"]["cuda:0"]
    assert (device["peak"], device["peak_line"]) == (4 * MiB, 4)


@pytest.mark.gpus(count=2)
def test_no_context_is_made_on_a_gpu_that_the_cell_leaves_alone(nb):
    report = nb.measure("x = torch.ones(8, device='cuda:1')")
    nb.run("%gpuwho\n%gpufree")
    assert list(report["devices"]) == ["cuda:1", "cpu"]
    assert not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.gpus("4GiB,8GiB", foreign="1GiB,2GiB")
def test_the_gpu_reconciles_with_nvml_and_is_matched_by_uuid(nb, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    gpu = nb.measure("x = torch.ones(2**20, device='cuda')")["devices"]["cuda:0"]["card"]
    assert gpu["uuid"] == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    parts = [gpu[part] for part in ("tensors", "cache", "context", "other_processes", "free")]
    assert parts[:4] == [4 * MiB, 16 * MiB, 300 * MiB, 2 * GiB]
    assert sum(parts) == gpu["total"] == 8 * GiB
    assert gpu["others"] == [{"pid": 3999001, "bytes": 2 * GiB}]
    assert os.getpid() != 3999001


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param(mode, marks=pytest.mark.gpus("4GiB", foreign="1GiB", nvml=mode))
        for mode in ("container", "wddm", "unsupported", "absent")
    ],
)
def test_what_nvml_will_not_say_is_unknown_not_zero(nb, mode):
    gpu = nb.measure("x = torch.ones(2**20, device='cuda')")["devices"]["cuda:0"]["card"]
    assert (gpu["this_process"], gpu["other_processes"], gpu["context"]) == (None, None, None)
    assert gpu["others"] == ([{"pid": 3999001, "bytes": None}] if mode == "wddm" else [])
    assert gpu["used"] == GiB + 320 * MiB
    assert gpu["unknown_because"] in " ".join(repr(nb.ns["measured"]).split())


@pytest.mark.gpus("4GiB", nvml="container")
def test_the_only_process_in_a_container_is_this_one(nb):
    gpu = nb.measure("x = torch.ones(2**20, device='cuda')")["devices"]["cuda:0"]["card"]
    assert (gpu["this_process"], gpu["other_processes"]) == (320 * MiB, 0)


@pytest.mark.gpus
def test_the_users_history_is_read_and_left_running(nb):
    nb.run(
        "torch.cuda.init()\ntorch.cuda.memory._record_memory_history(stacks='python')\na = torch.ones(1000, "
        "device='cuda')"
    )
    device = nb.measure("b = torch.ones(2000, device='cuda')")["devices"]["cuda:0"]
    nb.run("c = torch.ones(3000, device='cuda')")
    entries = [each for each in torch.cuda.memory._snapshot()["device_traces"][0] if each["action"] == "alloc"]
    assert [(each["size"], bool(each["frames"])) for each in entries] == [(4000, True), (8000, True), (12000, True)]
    assert device["peak_line"] == 2


@pytest.mark.gpus
def test_the_cell_can_turn_history_on_and_off(nb):
    code = """
    a = torch.ones(1000, device='cuda')
    torch.cuda.memory._record_memory_history(stacks='python')
    b = torch.ones(2000, device='cuda')
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)
    c = torch.ones(3000, device='cuda')
    """
    device = nb.measure(code)["devices"]["cuda:0"]
    assert [each["size"] for each in nb.ns["snapshot"]["device_traces"][0] if each["action"] == "alloc"] == [8000]
    assert [line["line"] for line in device["lines"]] == [7, 4, 2]
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.gpus
def test_library_workspaces_belong_to_no_module(nb):
    nb.ns["DEVICE"] = "cuda"
    nb.run(MLP)
    report = nb.measure("train_step()")
    modules = report["devices"]["cuda:0"]["modules"]
    assert rise(report, "cuda:0") > 8 * MiB > max(sum(module["parts"].values()) for module in modules)
    unnamed = [each["what"] for each in report["holders"] if each["path"] == "(unreachable)"]
    assert unnamed == ["cuBLAS workspaces"] * cuda.keeps_workspaces()
