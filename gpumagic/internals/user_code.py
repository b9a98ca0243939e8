"""Tell the user's files from those of libraries, and from our own."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path

_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_PYTHONS_FOLDERS = sysconfig.get_paths()
"""Read at once. Reading them makes an import, and we are asked about files in the middle of imports."""


def is_own_file(filename: str, *subpackages: str) -> bool:
    return filename.startswith(_OWN_FOLDER) and filename.startswith(subpackages or "", len(_OWN_FOLDER))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [_PYTHONS_FOLDERS[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [site.getusersitepackages(), str(Path(__file__).parents[1])]
    folders += getattr(sys.modules.get("torch"), "__path__", [])
    return tuple({form + os.sep for folder in folders for form in (folder, os.path.realpath(folder))})


@functools.lru_cache(maxsize=8192)
def is_user_file(filename: str) -> bool:
    """True for notebook cells and the user's own modules; false for installed libraries and generated code."""
    if filename.startswith("<"):
        return filename.startswith("<ipython-input-")
    elsewhere = ("site-packages", "dist-packages", "torchinductor_")
    return not filename.startswith(_library_folders()) and not any(part in filename for part in elsewhere)
