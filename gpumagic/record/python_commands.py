"""Name a command without its arguments, tell whether it runs Python, and write the one that measures inside it."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import PureWindowsPath

_PYTHON = re.compile(r"(python|pypy)[\d.]*w?(\.exe)?", re.I)
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate")
_TOOLS = re.compile(r"(pip\d*|uv|ensurepip|venv|ipykernel\w*|gpumagic|torch|wandb)(\..*)?")
_JOINED = re.compile(r"-[bBdEIOPqsSuv]*([mc])(.*)", re.S)
"""As in `-um` or `-mpip`."""
_TAKE_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def without_arguments(command: Sequence[str]) -> tuple[str, ...]:
    """The program, and the script or module that Python runs. An argument may be a secret, so none is kept."""
    program = _name(command[0])
    if not is_python(command):
        return (program.partition(" ")[0],)  # A process may have put its whole line there.
    words = target_of(command)
    length = 2 if words[:1] == ["-m"] else 1
    launched = [word for word in words[length:] if word == "gpumagic" or word.endswith(".py")][:1]
    return (program, *words[:length], *(launched if is_launcher(command) else ()))


def is_python(command: Sequence[str]) -> bool:
    return bool(command and _PYTHON.fullmatch(_name(command[0])))


def target_of(command: Sequence[str]) -> list[str]:
    """What follows the interpreter and its own options: a script, `-m` or `-c`, with the arguments."""
    words = list(command[1:])
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c", "-"):
        if joined := _JOINED.fullmatch(words[0]):
            return [f"-{joined[1]}", *filter(None, [joined[2]]), *words[1:]]
        del words[: 2 if words[0] in _TAKE_A_VALUE else 1]
    return words


def is_tool(command: Sequence[str]) -> bool:
    """An installer, or a library's helper. Nobody wants to measure inside those."""
    words = target_of(command)
    if is_launcher(command):
        return "gpumagic" in words
    return not words or "site-packages" in words[0] or bool(_TOOLS.fullmatch(_program(words)))


def is_measured(command: Sequence[str]) -> bool:
    """Whether it is `gpumagic run`, which prints its own report."""
    return is_python(command) and _program(target_of(command)) == "gpumagic"


def is_launcher(command: Sequence[str]) -> bool:
    return _program(target_of(command)) in _LAUNCHERS


def measuring(command: Sequence[str]) -> str | None:
    """The same command under `gpumagic run`. None for code that is not in a file."""
    words = target_of(command)
    if is_launcher(command):
        script = next((at for at, word in enumerate(words) if at and word.endswith(".py")), None)
        if script is None:
            return None
        launcher = ["python", *words[:2]] if words[0] == "-m" else [_name(words[0])]
        return shlex.join(
            [*launcher, *words[1 + (words[0] == "-m") : script], "-m", "gpumagic", "run", *words[script:]]
        )
    return None if words[0] in ("-c", "-") else _joined(["gpumagic", "run", *words])


def _joined(words: list[str]) -> str:
    """Windows has no single quotes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _program(words: Sequence[str]) -> str:
    if words[:1] == ["-m"] and words[1:]:
        return words[1]
    return _name(words[0]) if words else ""


def _name(path: str) -> str:
    return PureWindowsPath(path).name  # It knows both kinds of slash.
