"""A shell in the child, for a cell that has magics in it."""

import gc
from typing import Any

from gpumagic.dryrun.world import world

_START_PROGRAMS = ("script", "sh", "bash", "cmd", "sx", "system", "!")


def start(namespace: dict[str, Any]) -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    def skip(*_: Any, **__: Any) -> None:
        world.note("Skipped a shell command")

    def free(line: str) -> None:
        for name in line.replace(",", " ").split():
            namespace.pop(name, None)
            world.freed.add(name)
        gc.collect()
        for gpu in world.gpus:
            gpu.empty_cache()

    shell: Any = InteractiveShell.instance(user_ns=namespace, config=Config({"HistoryManager": {"enabled": False}}))
    shell.system = shell.getoutput = skip
    magics = shell.magics_manager
    for name in (*_START_PROGRAMS, *getattr(magics.registry.get("ScriptMagics"), "script_magics", ())):
        magics.magics["cell"][name] = skip
    shell.run_line_magic("load_ext", "gpumagic")
    magics.magics["line"]["gpufree"] = free
