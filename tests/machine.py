"""Which GPUs the tests run on: real ones where there are any, and otherwise the stand-ins."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

STUBGPU = Path(__file__).parent / "stubgpu/stubgpu"
ROOT = Path(__file__).parents[1]
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "STUBGPU_NVML": "absent"}
_UNITS = {"": 1, "MiB": 2**20, "GiB": 2**30}


def on_stand_ins():
    return "STUBGPU_CARDS" in os.environ


@functools.cache
def real_gpus():
    if on_stand_ins() or not shutil.which("nvidia-smi"):
        return 0
    query = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(query, capture_output=True, text=True).stdout or 0)


def why_no_stand_ins():
    if sys.platform != "linux" or not shutil.which("cc"):
        return "the stand-in GPUs need Linux and a C compiler"
    if not Path(sysconfig.get_path("purelib"), "nvidia/cu13/include/driver_types.h").exists():
        return "the stand-in GPUs need a CUDA 13 build of PyTorch"
    return None


def should_restart_on_stand_ins():
    wanted = os.environ.get("GPUMAGIC_TEST_GPUS") == "stand-in" or not real_gpus()
    return wanted and not on_stand_ins() and why_no_stand_ins() is None


def in_bytes(sizes):
    parts = (re.fullmatch(r"([\d.]+)(MiB|GiB|)", part) for part in sizes.split(","))
    return ",".join(str(int(float(part[1]) * _UNITS[part[2]])) for part in parts)


def gpu_settings(sizes=None, count=1, foreign="0", nvml="normal"):
    """The environment for a test's GPUs, or the reason why it cannot have them."""
    if on_stand_ins():
        gpus = in_bytes(sizes or ",".join(["11GiB"] * count))
        return {"STUBGPU_CARDS": gpus, "STUBGPU_FOREIGN": in_bytes(foreign), "STUBGPU_NVML": nvml}
    if not real_gpus():
        return f"no GPU, and {why_no_stand_ins()}"
    if sizes or foreign != "0" or nvml != "normal" or count > real_gpus():
        return "needs particular GPUs: runs with GPUMAGIC_TEST_GPUS=stand-in"
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
