"""Each test runs in its own fork of a process that has imported PyTorch and computed nothing.

So a test has a fresh shell, fresh allocators and GPUs of its own choosing, and a crash fails only that test.
Windows has no fork. There the tests share one process, and `scripts/test windows` lists those that can.
"""

import ctypes
import gc
import os
import sys

import pytest
from hypothesis import settings

from tests import forking, machine

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["GPUMAGIC_STRICT"] = "1"
_STATUS = pytest.StashKey[int]()


def pytest_configure(config):
    if hasattr(os, "fork"):
        config.pluginmanager.register(forking)
    if machine.should_restart_on_stand_ins():
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        command = [sys.executable, "-m", "pytest", *config.invocation_params.args]
        os.execv(sys.executable, [sys.executable, str(machine.STUBGPU), *command])


def pytest_sessionfinish(session, exitstatus):
    session.config.stash[_STATUS] = int(exitstatus)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    if "WINEPREFIX" in os.environ and sys.platform == "win32":  # There, any process that used Kineto hangs at exit.
        sys.stdout.flush()
        ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), config.stash.get(_STATUS, 1))


def pytest_collection_finish():
    # Once here, instead of once in each fork.
    import IPython.core.interactiveshell  # noqa: F401
    import torch._dynamo  # noqa: F401

    import gpumagic.api.measuring
    import gpumagic.dryrun.child  # noqa: F401

    gc.collect()
    gc.freeze()  # Or every collection and heap scan in a fork copies all of PyTorch's pages.


@pytest.fixture(autouse=True)
def _gpus(request, monkeypatch):
    marker = request.node.get_closest_marker("gpus")
    found = machine.gpu_settings(*marker.args, **marker.kwargs) if marker else machine.NO_GPUS
    if isinstance(found, str):
        pytest.skip(found)
    for name, value in found.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))


@pytest.fixture
def warm_child(monkeypatch):
    from tests import warm_child

    if hasattr(os, "fork"):
        warm_child.install(monkeypatch)


@pytest.fixture
def nb(tmp_path, monkeypatch):
    from tests.notebook import Notebook

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    notebook = Notebook()
    yield notebook
    if not hasattr(os, "fork"):
        notebook.close()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpus)])
def device(request, nb):
    nb.ns["DEVICE"] = request.param
    return request.param


@pytest.fixture(params=["confined", "unconfined"])
def is_confined(request, monkeypatch):
    """Unconfined, the child finds a system that has neither Landlock nor seccomp."""
    from gpumagic.dryrun.outside import confinement
    from tests import warm_child

    if sys.platform != "linux":
        return pytest.skip("only Linux can confine a simulation") if request.param == "confined" else False
    if request.param == "unconfined":
        monkeypatch.setattr(confinement, "landlock_version", lambda: 0)
        monkeypatch.setattr(confinement, "_allow_writes_only_in", lambda *_: None)
        monkeypatch.setattr(confinement, "install_filter", lambda _: None)
    warm_child.install(monkeypatch)
    return request.param == "confined"
