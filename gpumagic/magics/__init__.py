"""All that knows IPython. Nothing here imports PyTorch until a magic runs."""

from typing import Any

from gpumagic.magics.extension import Extension

ATTRIBUTE = Extension.ATTRIBUTE


def load(shell: Any) -> None:
    unload(shell)
    setattr(shell, ATTRIBUTE, Extension(shell))


def unload(shell: Any) -> None:
    """The extension is found through the shell, so that this also works after the modules were reloaded."""
    if extension := vars(shell).pop(ATTRIBUTE, None):
        extension.close()
