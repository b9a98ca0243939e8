"""Let a simulation of `generate()` reach its last token. Most tokens only make the cache longer."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from gpumagic.dryrun.gpu.parameters import become
from gpumagic.dryrun.world import world
from gpumagic.internals.on_import import wrap_on_import
from gpumagic.libraries.generate import filled, layers_of
from gpumagic.libraries.running import is_a

_FIRST, _LAST, _MOST_PENDING = 4, 3, 64


class _Decoding:
    """Takes the place of a model's `forward` while it generates."""

    current: "_Decoding | None" = None

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.tokens_left = math.inf
        self.__wrapped__ = forward  # `generate` reads its signature.
        self._calls = self._pending = 0
        self.is_skipping, self.leap = False, 0
        """The tokens that this round of the loop leaves out altogether."""
        self._tracer: Any = None
        self._place = world.place()
        self._output: tuple[type, str, torch.Size, torch.dtype, torch.device] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, cache = next(
            ((key, value) for key, value in kwargs.items() if is_a(value, "transformers", "Cache")), ("", None)
        )
        layers, self._calls = filled(layers_of(getattr(cache, "self_attention_cache", cache))), self._calls + 1
        grows = bool(layers) and all(is_a(layer, "transformers", "DynamicLayer") for layer in layers)
        is_plain = (
            grows
            and not getattr(cache, "offloading", False)
            and not any(kwargs.get(f"output_{output}") for output in ("attentions", "hidden_states"))
        )
        is_in_between = self._calls > _FIRST and _LAST < self.tokens_left < math.inf and self._calls.bit_count() > 1
        self.is_skipping = bool(world.may_skip and is_plain and is_in_between and self._output)
        if not self.is_skipping or not self._output:
            self.trace_again()
            self._catch_up(layers)
            return self._noted(self.__wrapped__(*args, **kwargs), name, cache)
        self._pending += 1
        self._tracer = self._tracer or sys.gettrace()
        sys.settrace(None)  # It would double the time of what `generate` does between two tokens.
        world.skip("generated tokens", 1, 0, self._place)
        if self._pending >= _MOST_PENDING:
            self._catch_up(layers)
        kind, field, shape, dtype, device = self._output
        return kind(**{"logits": torch.empty(shape, dtype=dtype, device=device), field: cache})

    def plan_leap(self) -> int:
        self.leap = int(min(_MOST_PENDING, self.tokens_left - _LAST - 1)) if self.is_skipping else 0
        self._pending += self.leap
        if self.leap:
            world.skip("generated tokens", self.leap, 0, self._place)
        return self.leap

    def trace_again(self) -> None:
        if self._tracer:
            sys.settrace(self._tracer)
        self._tracer = None

    def _catch_up(self, layers: list[Any]) -> None:
        if self._pending:
            for layer in layers:
                layer.update(_more_tokens(layer.keys, self._pending), _more_tokens(layer.values, self._pending))
        self._pending = 0

    def _noted(self, output: Any, name: str, cache: Any) -> Any:
        """Only a call that took one token, and returned just logits and the cache, can be stood in for."""
        fields = set(output) - {"encoder_last_hidden_state"} if isinstance(output, dict) else set()
        is_plain = fields == {"logits", name} and output[name] is cache and output["logits"].shape[1] == 1
        logits = output["logits"] if is_plain else None
        self._output = (type(output), name, logits.shape, logits.dtype, logits.device) if logits is not None else None
        return output


def _more_tokens(cached: Any, count: int) -> Any:
    return cached.new_empty(*cached.shape[:2], count, cached.shape[3])


def prepare_simulation() -> None:
    wrap_on_import("transformers.generation.utils", "GenerationMixin.generate", _skipping_tokens)
    wrap_on_import("transformers.generation.utils", "GenerationMixin._update_model_kwargs_for_generation", _leaping)
    wrap_on_import("transformers.generation.stopping_criteria", "MaxLengthCriteria.__call__", _counting_tokens)


def _skipping_tokens(generate: Callable[..., Any]) -> Callable[..., Any]:
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        configs = (kwargs, vars(kwargs.get("generation_config") or model.generation_config))
        if any(config.get(name) for config in configs for name in ("output_scores", "output_logits")):  # Those pile up.
            return generate(model, *args, **kwargs)
        own, outer = vars(model).get("forward"), _Decoding.current
        vars(model)["forward"] = _Decoding.current = decoding = _Decoding(model.forward)
        try:
            return generate(model, *args, **kwargs)
        finally:
            decoding.trace_again()
            _Decoding.current = outer
            if own is None:
                vars(model).pop("forward")
            else:
                vars(model).update(forward=own)

    return call


def _leaping(update: Callable[..., Any]) -> Callable[..., Any]:
    """The masks grow here, and the tokens grow when their length is checked. Beam search keeps its own count."""

    def call(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_code.co_name
        is_plain = caller == "_sample" and "num_new_tokens" not in kwargs and "token_type_ids" not in args[2]
        if _Decoding.current and is_plain:
            kwargs["num_new_tokens"] = 1 + _Decoding.current.plan_leap()
        return update(*args, **kwargs)

    return call


def _counting_tokens(check: Callable[..., Any]) -> Callable[..., Any]:
    def call(criterion: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if decoding := _Decoding.current:
            if decoding.leap:
                become(input_ids, torch.nn.functional.pad(input_ids, (0, decoding.leap), value=1), is_parameter=False)
            decoding.leap = 0
            decoding.tokens_left = criterion.max_length - input_ids.shape[1]
        return check(criterion, input_ids, *args, **kwargs)

    return call
