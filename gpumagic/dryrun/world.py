"""The child's simulated machine, and what it has had to assume."""

import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from gpumagic.dryrun.gpu.allocator import Allocator
from gpumagic.dryrun.gpu_models import GpuModel
from gpumagic.dryrun.job import Course, Work
from gpumagic.internals import call_stack, user_code

HOST = -1


class OutOfTime(BaseException):
    """Not an Exception, so that the user's `except` does not swallow it."""


class World:
    def __init__(self) -> None:
        self.models: tuple[GpuModel, ...] = ()
        self.gpus: list[Allocator] = []
        self.current = 0
        self.in_kernel = False
        """While a meta kernel runs, simulated tensors say that they are meta tensors."""
        self.making: tuple[str, list[Any]] | None = None
        """The operator whose results are getting their memory, and their shapes."""
        self.workspaces: dict[tuple[int, int, bool], object] = {}
        self.placed: dict[tuple[int, int], tuple[int, int]] = {}
        """By GPU and real address: the address and size of the block that was laid out for it here."""
        self.deadline = self.most_operators = self.most_bytes = math.inf
        self.operators = self.host_bytes = self.depth = 0
        """How many operators have run, the bytes of simulated CPU tensors, and how many modules are being called."""
        self.may_skip = True
        self.skipped: Counter[tuple[str, str]] = Counter()
        self.steps: Any = SimpleNamespace(count=0)
        self.pinned: dict[str, Any] = {}
        self.loaders: set[tuple[int | None, int | None]] = set()
        """The batch size and the rows of each that was used."""
        self.is_complete = True
        self.course, self.work = Course(), Work()
        self.is_numbered = self.is_timed_out = self.ignores_growth = False
        self.reads: dict[int, str] = {}
        """By number, in order: what was read, printed or saved."""
        self.freed: set[str] = set()
        self.script: dict[str, bytes] | None = None
        self.decisions: defaultdict[str, bytearray] = defaultdict(bytearray)
        self.has_guessed = self.floats_decide = False
        """Whether any value was guessed, and whether a float has since been compared or rounded."""
        self.guesses: dict[str, bool] = {}
        """By place: whether only floats were guessed there."""
        self.sizes: set[int] = set()
        self.assumptions: dict[str, None] = {}
        self.unforeseen: dict[str, str] = {}
        self.growth_left_out = self.unchecked_need = self.ranks = 0
        self.held_back: dict[str, None] = {}
        """What the cell tried to send."""
        self.notes: dict[str, Counter[str]] = {}
        self.skipped_writes: dict[str, dict[str, None]] = {}
        """By line."""
        self.name_place: Callable[[str, int], str] = lambda file, line: f"line {line}"

    def note(self, what: str) -> None:
        """Record an assumption, with the user's line that led to it."""
        self.notes.setdefault(what, Counter())[self.place()] += 1

    def skip_writing(self, what: str) -> None:
        """What no line of the user's led to is nothing that they would miss."""
        if place := self.place():
            self.skipped_writes.setdefault(place, {})[what] = None

    def guess_number(self, is_float: bool) -> None:
        place = self.place() or "a library's line"
        self.has_guessed, self.guesses[place] = True, is_float and self.guesses.get(place, True)

    def assume(self, what: str) -> None:
        """For what could change a size. The verdict is then unknown."""
        self.assumptions[what] = None

    def level(self) -> int:
        return sum(gpu.allocated for gpu in self.gpus)

    def hold_back(self, what: str) -> None:
        self.held_back[what] = None

    def place(self) -> str:
        frames = call_stack.stack(sys._getframe())
        frame = next((frame for frame in frames if user_code.is_user_file(frame.f_code.co_filename)), None)
        return self.name_place(frame.f_code.co_filename, frame.f_lineno) if frame else ""

    def skip(self, what: str, rounds: int, steps: int, place: str | None = None) -> None:
        self.skipped[what, place or self.place()] += rounds
        self.steps.count += steps

    def see_unchecked(self, name: str, gpu: int, size: int) -> None:
        """Kernels that were measured hold up to about four times their largest tensor."""
        self.unchecked_need = max(self.unchecked_need, need := self.gpus[gpu].allocated + 4 * size)
        if need > self.models[gpu].room:
            self.assume(
                f"the operator `{name}` on {self.place()}, which has not been checked, needs no more than its result"
            )

    def decide(self, question: str, own_answer: bool) -> bool:
        """Whether to skip or end a round. Two runs can be compared only if the second answers as the first did."""
        answers = self.decisions[question]
        given = self.script.get(question, b"") if self.script else b""
        answers.append(given[len(answers)] if len(answers) < len(given) else own_answer)
        return bool(answers[-1])

    def is_enough(self) -> bool:
        """Whether a trial that only looks for the first trouble has seen enough."""
        return self.operators > self.most_operators or any(gpu.allocated > self.most_bytes for gpu in self.gpus)

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            self.deadline, self.is_complete, self.is_timed_out = math.inf, False, True
            self.note("Stopped at the time limit, which `--time-limit` raises")
            raise OutOfTime

    def index_of(self, device: Any) -> int | None:
        """A GPU's number or HOST, from any way of writing a device. None for the user's own meta device."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cpu":
            return HOST
        if device.type == "meta":
            return None if device.index is None else int(device.index)
        if device.type == "mps":  # A notebook that was written on a Mac.
            return 0
        if device.type != "cuda":
            raise NotImplementedError(f"only CUDA GPUs can be simulated, not {device.type}")
        index = self.current if device.index is None else device.index
        if index < self.ranks:  # The GPUs of the other ranks are like this one.
            return 0
        if index >= len(self.gpus):
            raise RuntimeError(f"there is no cuda:{index} among the {len(self.gpus)} simulated. Give `--on` more GPUs")
        return index

    def gpu_of(self, device: Any = None) -> int:
        index = None if device is None else self.index_of(device)
        return self.current if index is None or index == HOST else index


world = World()
