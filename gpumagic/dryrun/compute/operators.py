"""Run each operator on shapes alone, and give its results simulated memory."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from gpumagic.dryrun.compute import (
    backward_formulas,
    guesses,
    kernel_table,
    kernel_temporaries,
    origins,
    refusals,
    work,
)
from gpumagic.dryrun.gpu.tensor import (
    CPU,
    META,
    Memory,
    Simulated,
    is_small,
    memory_of,
    meta_like,
    native_device,
    simulated,
    value_of,
)
from gpumagic.dryrun.proof import mapped_files, numbering
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals import autograd, dispatch
from gpumagic.internals.dispatch import map_tensors, tensors_in
from gpumagic.internals.tensors import SIMULATED

aten: Any = torch.ops.aten
overrides: dict[Any, Callable[..., Any]] = {}
"""Composite operators for which a GPU chooses other kernels than the CPU does."""
python_kernels: dict[str, Callable[..., Any]] = {}
"""By name: a library's own kernels for a GPU, which make their tensors in Python."""
wrappers: list[type] = []
"""Classes of tensors that pass their operators on to a tensor inside them."""

_ALIASES = {aten._unsafe_view, aten.set_, aten.unsafe_split, aten.lift_fresh}
_UNWRITTEN = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_NO_OVERFLOW = {aten._amp_foreach_non_finite_check_and_unscale_, aten._amp_update_scale_}
_WELL_BEHAVED = {aten.isnan: False, aten.isinf: False}
_ABSORBING = {aten.bitwise_or: True, aten.bitwise_and: False}
_MAY_SET_A_SHAPE = (int, str, torch.dtype, torch.memory_format)
_MOST_INPUTS_TO_COMPUTE = 1 << 23
_shapes: dict[Any, Any] = {}


class _Traits(NamedTuple):
    writes: list[tuple[int, str]]
    is_view: bool
    is_plain_view: bool
    depends_on_values: bool
    is_composite: bool
    is_checked: bool


@functools.cache
def _traits(operator: Any) -> _Traits:
    tags = operator.tags
    is_view = operator.is_view or torch.Tag.inplace_view in tags or operator.overloadpacket in _ALIASES
    is_dynamic = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
    is_dynamic |= operator.name() in (guesses.NMS, "aten::_unique")  # Not every release tags these.
    is_simple = "foreach" in operator.name() or torch.Tag.pointwise in tags
    writes, is_composite = dispatch.written_arguments(operator), dispatch.is_composite(operator)
    return _Traits(
        writes=writes,
        is_view=is_view,
        is_plain_view=is_view and not (writes or is_dynamic or is_composite),
        depends_on_values=is_dynamic,
        is_composite=is_composite,
        is_checked=is_simple
        or kernel_table.is_checked(operator.name())
        or operator.overloadpacket in kernel_temporaries.GROUP_NORM,
    )


class Mode(dispatch.Mode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or each operator goes through Dynamo's wrapper."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is dispatch.ASK_DEVICE:
            return META if world.in_kernel else native_device(memory_of(args[0]).gpu)
        tracer = sys.gettrace()
        sys.settrace(None)  # No line of the user's runs in here, and tracing would double the time.
        try:
            return self._dispatch(operator, types, args, kwargs or {})
        finally:
            sys.settrace(tracer)

    def _dispatch(self, operator: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if wrappers and any(kind in wrappers for kind in types):
            return NotImplemented
        traits = _traits(operator)
        if traits.writes and world.is_numbered and not traits.is_view:
            mapped_files.note_written(
                tensor for tensor in _written(traits, args, kwargs) if not isinstance(tensor, Simulated)
            )
        if not types and (traits.is_view or traits.writes) and not kwargs and not traits.is_composite:
            return operator(*args)  # Real tensors, as when a batch is put together.
        if traits.is_plain_view and type(args[0]) is Simulated:
            return _view(operator, args, kwargs)
        call = _Call(operator, args, dict(kwargs))
        kernel = python_kernels.get(operator.name()) if python_kernels else None
        if kernel and any(tensor.is_cuda for tensor in call.simulated):
            with self:
                return numbering.as_one_operator(kernel)(*args, **call.kwargs)
        if traits.is_composite:  # Under inference_mode these arrive whole.
            with self:
                own = overrides.get(operator) if call.simulated else None
                return own(*args, **call.kwargs) if own else dispatch.decompose(operator, *args, **call.kwargs)
        with dispatch.no_torch_function():
            if not world.is_numbered or traits.is_view:
                return call.run()
            results = numbering.numbered(operator, args, call.kwargs, bool(call.simulated), call.written(), call.run)
            if call.simulated or isinstance(results, Simulated):
                work.count(operator, args, call.kwargs, call.inputs, results)
            return results


def _written(traits: _Traits, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in traits.writes])


def _view(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Half of all operators. They get no memory, no values and no number."""
    world.operators += 1
    world.in_kernel = True
    try:
        with dispatch.no_dispatch():
            results = operator(*args, **kwargs)
            return map_tensors(lambda view: view if view is args[0] else simulated(view, HOST), results)
    finally:
        world.in_kernel = False


class _Call:
    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator, self.packet, self.args, self.kwargs = operator, operator.overloadpacket, args, kwargs
        self.traits = _traits(operator)
        self.inputs = tensors_in((args, kwargs))
        self.simulated = [tensor for tensor in self.inputs if isinstance(tensor, Simulated)]
        self.is_known = all(memory_of(tensor).values is not None for tensor in self.simulated)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False

    def run(self) -> Any:
        world.check_time()
        world.operators += 1
        if self.simulated and "sparse_c" in self.packet.__name__:
            raise NotImplementedError("sparse tensors cannot be simulated")
        if self.packet in _NO_OVERFLOW:
            return self.args[0] if dispatch.has_results(self.operator) else None
        gpu, traits = self._gpu(), self.traits
        stays_real = gpu is None or (gpu == HOST and (traits.is_view or traits.writes or traits.depends_on_values))
        if stays_real and not self.simulated:
            return self.operator(*self.args, **self.kwargs)
        if gpu is not None and gpu != HOST and not autograd.is_in_backward():
            refusals.check_dtypes(self.packet, self.args)
        if gpu != HOST and any(tensor.requires_grad for tensor in self.inputs):
            self.is_known = False  # Weights are random, and skipped rounds would have trained them.
        reused = backward_formulas.result_in_place(self.packet, self.args)
        world.in_kernel = True
        try:
            with dispatch.no_dispatch():
                results = self._simulate(gpu) if reused is None else _forgotten(reused)
        finally:
            world.in_kernel, world.making = False, None
        if not traits.is_view:
            origins.note(self.packet.__name__, self.simulated, tensors_in(results))
        if self.packet in kernel_temporaries.COPIES:
            given = dispatch.by_name(self.operator, self.args, self.kwargs)
            kernel_temporaries.use_for_a_copy(self.inputs[-1], results, given.get("non_blocking", False))
        if gpu is not None and gpu != HOST and not traits.is_view:
            backward_formulas.note(self.packet, outputs := tensors_in(results))
            kernel_temporaries.use(self.operator, self.args, self.kwargs, self.inputs, outputs, gpu)
            if not traits.is_checked:
                world.see_unchecked(self.packet.__name__, gpu, kernel_table.sizes_of(self.inputs, outputs)[-1])
        return results

    def _gpu(self) -> int | None:
        placed = (tensor for tensor in self.inputs if tensor.dim() or tensor.is_cuda)
        gpus = {
            memory_of(tensor).gpu if isinstance(tensor, Simulated) else HOST for tensor in placed if not tensor.is_meta
        }
        if len(gpus) > 1 or self.packet is aten.stack:
            refusals.check_devices(self.packet, self.inputs)
        if self.kwargs.get("device") is not None:
            return world.index_of(self.kwargs["device"])
        return None if any(tensor.is_meta for tensor in self.inputs) else max(gpus, default=HOST)

    def _on(self, device: torch.device, convert: Callable[[Any], Any]) -> Any:
        kwargs = {**self.kwargs, "device": device} if "device" in self.kwargs else self.kwargs
        return self.operator(*map_tensors(convert, self.args), **map_tensors(convert, kwargs))

    def _compute(self) -> Any:
        results = self._on(CPU, value_of)
        return results.zero_() if self.packet in _UNWRITTEN else results  # Each run must find the same there.

    def _simulate(self, gpu: int | None) -> Any:
        values = None
        if self.traits.depends_on_values and (self.packet is not aten.index or any(map(guesses.is_mask, self.args[1]))):
            values = self._compute() if self.is_known else None
            results = self._unknown_shapes() if values is None else map_tensors(meta_like, values)
        else:
            results = self._on(META, _as_meta) if self.traits.is_view else self._shapes()
        if gpu is None:
            return results
        if self.traits.writes and (written := self._write()) is not None and isinstance(results, torch.Tensor):
            return written
        outputs = tensors_in(results)
        world.making = (self.packet.__name__, outputs)
        is_new = not self.traits.is_view and not self.traits.writes
        if values is None and is_new and all(is_small(output, gpu) for output in outputs):
            values = self._small_values(gpu, results)
        if values is not None and gpu == HOST:
            return values
        results = map_tensors(
            lambda tensor: tensor if isinstance(tensor, Simulated) else simulated(tensor, gpu),
            kernel_temporaries.with_spare_room(self.packet, self.args, results) if gpu != HOST else results,
        )
        for output, value in zip(tensors_in(results), tensors_in(values), strict=False):
            if value.shape != output.shape:  # What a kernel keeps for backward differs between devices.
                continue
            copy = torch.empty_strided(output.shape, output.stride(), dtype=output.dtype, device=CPU).copy_(value)
            memory_of(output).values = copy.untyped_storage()
        return results

    def _unknown_shapes(self) -> Any:
        if self.packet is aten.index and all(index is None or value_of(index) is not None for index in self.args[1]):
            spread = (
                value_of(index).nonzero().unbind(1) if guesses.is_mask(index) else [index] for index in self.args[1]
            )
            return self.operator(
                _as_meta(self.args[0]), map_tensors(_as_meta, [part for parts in spread for part in parts])
            )
        if self.packet is aten.masked_select and (mask := value_of(self.args[1])) is not None:
            count = int(mask.sum()) * torch.broadcast_shapes(mask.shape, self.args[0].shape).numel() // mask.numel()
            return torch.empty(count, dtype=self.args[0].dtype, device=META)
        if self.packet is aten.bincount and (indices := value_of(self.args[0])) is not None:  # But not the weights.
            return meta_like(self.operator(indices, None, *self.args[2:])).to(self.args[1].dtype)
        if self.kwargs.get("output_size") is not None:
            return self._on(META, _as_meta)
        return guesses.guess(self.operator, map_tensors(_as_meta, self.args))

    def _shapes(self) -> Any:
        """Many meta kernels are slow Python, and a training loop asks the same questions at every step."""
        writes = self.traits.writes
        key = (self.operator, _describe(self.args), _describe(list(self.kwargs.items())), torch.get_default_dtype())
        if key in _shapes:
            if not writes:
                return map_tensors(meta_like, _shapes[key])
            return self.args[0] if dispatch.has_results(self.operator) else None
        try:
            results = self._for_each_form() if self._is_for_each() else self._on(META, _as_meta)
        except NotImplementedError:
            if not self.is_known:
                raise NotImplementedError(
                    f"PyTorch cannot work out shapes for the operator `{self.operator}`"
                ) from None
            results = self._compute()
        if writes:
            keeps_its_shape = "out" not in self.kwargs and self.packet is not aten.resize_
            if keeps_its_shape and self.inputs and (results is None or results is self.args[0]):
                _shapes[key] = None
            return results
        results = kernel_temporaries.as_on_a_gpu(self.packet, self.args, results)
        if self.inputs:
            _shapes[key] = map_tensors(meta_like, results)
        return map_tensors(meta_like, results)  # A fresh storage of just the right size.

    def _is_for_each(self) -> bool:
        lengths = {len(argument) for argument in self.args if isinstance(argument, list)}
        has_tensor = any(isinstance(argument, torch.Tensor) for argument in self.args)
        return self.packet.__name__.startswith("_foreach") and len(lengths) == 1 and not has_tensor

    def _for_each_form(self) -> Any:
        """An optimizer's lists have hundreds of weights, but only a few shapes."""
        forms = list(zip(*(_describe(argument) for argument in self.args if isinstance(argument, list)), strict=True))
        places = {form: at for at, form in enumerate(forms)}
        args = [
            [argument[at] for at in places.values()] if isinstance(argument, list) else argument
            for argument in self.args
        ]
        results = self.operator(*map_tensors(_as_meta, args), **map_tensors(_as_meta, self.kwargs))
        if results is None:
            return None
        by_form = dict(zip(places, results, strict=True))
        return [by_form[form] for form in forms]

    def written(self) -> list[Any]:
        return _written(self.traits, self.args, self.kwargs) if self.traits.writes else []

    def _write(self) -> Any:
        """The one tensor that was written, if there is just one."""
        written = self.written()
        pretend = [tensor for tensor in written if isinstance(tensor, Simulated)]
        for tensor in pretend:
            if (storage := tensor.untyped_storage()).nbytes() > memory_of(tensor).size:
                setattr(storage, SIMULATED, Memory(memory_of(tensor).gpu, storage.nbytes()))
                self.is_known = False
        if not self.traits.is_view and self.is_known:
            self._compute()
        elif not self.traits.is_view:
            for tensor in pretend:
                memory_of(tensor).values = None
        return written[0] if len(written) == 1 else None

    def _small_values(self, gpu: int, results: Any) -> Any:
        """Indices, masks and counters steer a program, so work them out where that is cheap."""
        if self.is_known and (gpu == HOST or sum(tensor.numel() for tensor in self.inputs) < _MOST_INPUTS_TO_COMPUTE):
            with suppress(NotImplementedError):
                return self._compute()
        answer = _WELL_BEHAVED.get(self.packet)
        if self.packet in _ABSORBING:  # `unknown | True` is True, which lets `generate` stop at its length.
            known = [value for value in map(value_of, self.inputs) if value is not None]
            wanted = _ABSORBING[self.packet]
            if any(value.all() and results.dtype == torch.bool if wanted else not value.any() for value in known):
                answer = wanted
        return None if answer is None else torch.full(results.shape, answer, dtype=results.dtype, device=CPU)


def _forgotten(tensor: Any) -> Any:
    """Another tensor on the same memory, whose contents are no longer known."""
    memory_of(tensor).values = None
    return simulated(tensor.detach(), HOST)


def _as_meta(tensor: Any) -> Any:
    return tensor if isinstance(tensor, Simulated) else meta_like(tensor)


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    return (type(value), value) if isinstance(value, _MAY_SET_A_SHAPE) else type(value)
