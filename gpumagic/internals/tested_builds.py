"""The builds of PyTorch whose C++ structures may be read in place. A wrong guess there would end the process.

Add a build only once the suite has passed on it with the entry in place. Other builds take a slower or poorer way.
"""

import platform
import sys

import torch

_LINUX_X86_64 = {
    "5811a8d7da873dd699ff6687092c225caffcf1bb": "2.9.1",
    "cf30153c4c131c8164ee7798e5022d810682e2cb": "2.13.0",
    "5c4886908584029761b579af026dcfb627c84070": "2.14.1",
}


def is_tested() -> bool:
    """The official wheels name their commit, and their CUDA version or the CPU. Other packagers' builds do not."""
    release, _, flavour = torch.__version__.partition("+")
    is_official = _LINUX_X86_64.get(torch.version.git_version) == release and flavour.startswith(("cpu", "cu"))
    return is_official and sys.platform == "linux" and platform.machine() == "x86_64"
