"""The calls of models and the backward passes in the detailed window, and which graphs those passes used."""

import itertools
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from gpumagic.capture.calls import shapes
from gpumagic.capture.calls.called_modules import Models
from gpumagic.internals import autograd, call_stack, clock, modules, tensors, user_code
from gpumagic.record.report import Shaped
from gpumagic.record.trace import NO_MODULE, Backward, Call, LibraryState, Line, LossGraph, Sighting, Site
from gpumagic.record.units import KiB

_LARGE = 256 * KiB
_PASS_THE_CALL_ON = ("_call_impl", "_wrapped_call_impl")
_MOST_FORMS, _MOST_LOOKS_AT_A_LINE, _MOST_READINGS = 5000, 3, 40


class CallLog:
    def __init__(
        self,
        models: Models,
        read_graph: Callable[[Sequence[Any]], LossGraph | None],
        read_library_state: Callable[[FrameType], LibraryState],
    ) -> None:
        self.calls: list[Call] = []
        self.backwards: list[Backward] = []
        self.used: set[int] = set()
        self.forms: set[tuple[int, Shaped]] = set()
        self.time_first: set[tuple[int, ...]] = set()
        self.sightings: list[Sighting] = []
        self._models, self._read_graph, self._read_library_state = models, read_graph, read_library_state
        self._library_states: dict[tuple[Any, ...], tuple[LibraryState, int, tuple[Shaped, ...]]] = {}
        self._waiting: list[Call] = []
        """Calls that made a graph which no backward pass has used yet."""
        self._proven: dict[tuple[Any, ...], LossGraph] = {}
        self._mixes_rows: dict[tuple[int, bool], bool] = {}

    def begin_call(
        self, frame: FrameType, variables: dict[str, Any], index: int, site: Site, stack: tuple[Line, ...]
    ) -> Callable[[Any, int], None]:
        """Returns what to call with the output, and the time, when it ends."""
        module, with_grad = variables["self"], torch.is_grad_enabled()
        training, column = bool(vars(module).get("training")), _column_of_call(frame)
        if (index, training) not in self._mixes_rows:
            self._mixes_rows[index, training] = _mixes_rows(module)
        with tensors.undisturbed():
            inputs = shapes.of_arguments(variables["args"], variables["kwargs"])
            for _, tensor in shapes.tensors_in("", (variables["args"], variables["kwargs"]), 3):
                self._sight(tensor)
        libraries = self._library_state_of(frame, (index, stack, training, with_grad), inputs[:1])
        weight, start, first_node = self._models.weight(module, index), clock.now(), autograd.next_node_number()

        def end(output: Any, time: int) -> None:
            self.note_output(index, output)
            with tensors.undisturbed():
                form = tensors.shaped(output) if tensors.is_tensor(output) else None
            nodes, mixes = range(first_node, autograd.next_node_number()), self._mixes_rows[index, training]
            call = Call(
                start,
                time,
                index,
                weight,
                with_grad,
                nodes,
                site,
                training,
                inputs,
                form,
                stack,
                column,
                mixes,
                *libraries,
            )
            self.calls.append(call)
            if with_grad and nodes:
                self._waiting.append(call)

        return end

    def _library_state_of(self, frame: FrameType, key: tuple[Any, ...], first: tuple[Shaped, ...]) -> LibraryState:
        """A loop's calls are alike, so they are read again only at first, and when the input has another shape."""
        libraries, readings, last = self._library_states.get(key, (LibraryState(), 0, ()))
        is_worth_another = first != last and readings < _MOST_READINGS and libraries.library_objects
        if readings < _MOST_LOOKS_AT_A_LINE or is_worth_another:
            libraries = self._read_library_state(frame)
            self._library_states[key] = (libraries, readings + 1, first)
        return libraries

    def note_input(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Of an inner module. A failure may free it before anything else has seen it."""
        with torch._C.DisableTorchFunction():
            if args and tensors.is_tensor(args[0]) and tensors.element_bytes(args[0]) >= _LARGE:
                self._sight(args[0])
                if vars(module).get("batch_first") is False and (form := tensors.shaped(args[0])):
                    self.time_first.add(form.shape[:2])

    def note_output(self, index: int, output: Any) -> None:
        with torch._C.DisableTorchFunction():
            if len(self.forms) < _MOST_FORMS:
                for _, tensor in shapes.tensors_in("", output):
                    if tensors.element_bytes(tensor) >= _LARGE and (form := tensors.shaped(tensor)):
                        self.forms.add((index, form))
                        self._sight(tensor)

    def _sight(self, tensor: Any) -> None:
        if len(self.sightings) < _MOST_FORMS and (sighting := tensors.sighting(tensor)):
            self.sightings.append(sighting)

    def begin_backward(self, frame: FrameType, stack: tuple[Line, ...]) -> Callable[[int], None]:
        variables = call_stack.read_locals(frame)
        arguments = variables.get("args", ())
        keeps_graph = len(arguments) > 1 and not tensors.is_tensor(arguments[1]) and bool(arguments[1])
        self._mark_used(variables.get("t_outputs", ()), stack)
        start = clock.now()
        return lambda time: self.backwards.append(
            Backward(start, time, keeps_graph, autograd.next_node_number(), stack)
        )

    def _mark_used(self, losses: Sequence[Any], stack: tuple[Line, ...]) -> None:
        """A loop does the same at every step, so the graph is read again only when something differs."""
        key = (stack, *((call.module, call.stack, call.inputs) for call in self._waiting[:64]))
        graph = self._proven.get(key)
        waiting = self._waiting
        if graph is None and (graph := self._read_graph(losses)):
            self.sightings += (sighting for sighting in graph.saved if sighting.form.bytes >= _LARGE)
            saved = {sighting.form for sighting in graph.saved}
            squares = (form for form in saved if form.bytes >= _LARGE or len(set(form.shape)) == 1)
            self.forms.update((NO_MODULE, form) for form in squares if len(self.forms) < _MOST_FORMS)
            waiting = [call for call in waiting if _has_any(graph.nodes, call.nodes)]
            if len(waiting) == len(self._waiting):
                self._proven[key] = graph._replace(nodes=(), saved=())
        self.used.update(call.start for call in waiting)
        self._waiting = [call for call in self._waiting if call.start not in self.used]


def _column_of_call(frame: FrameType) -> int | None:
    """The interpreter knows which expression is running from Python 3.11."""
    callers = (outer for outer in call_stack.stack(frame) if outer.f_code.co_name not in _PASS_THE_CALL_ON)
    caller = next((caller for caller in callers if not user_code.is_own_file(caller.f_code.co_filename)), None)
    if sys.version_info < (3, 11) or caller is None or not user_code.is_user_file(caller.f_code.co_filename):
        return None
    *_, end = next(itertools.islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))
    return end


def _has_any(numbers: Sequence[int], wanted: range) -> bool:
    position = bisect_left(numbers, wanted.start)
    return position < len(numbers) and numbers[position] < wanted.stop


def _mixes_rows(model: nn.Module) -> bool:
    parts = (module for _, _, module in modules.tree(model))
    return any(
        isinstance(module, nn.modules.batchnorm._BatchNorm) and modules.state(module)["training"] for module in parts
    )
