"""`generate()` of transformers, and its key-value cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import all_calls, calls_in
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, set_arguments
from gpumagic.fixes.library_object import LibraryObject, library_objects_of
from gpumagic.fixes.memory_peak import MemoryPeak, peak_of
from gpumagic.libraries.running import Running, is_a
from gpumagic.record.changes import Change
from gpumagic.record.report import Severity, Stage
from gpumagic.record.units import plural, size

_IN_PARTS = '''\
def in_parts(generate, rows, padding):
    """Like `generate`, but for a few prompts at a time."""
    def call(*args, **kwargs):
        count = len(next(each for each in (*args, *kwargs.values()) if torch.is_tensor(each)))
        parts = []
        for start in range(0, count, rows):
            torch.cuda.empty_cache()  # A growing cache fits badly into old blocks.
            cut = lambda value: value[start : start + rows] if torch.is_tensor(value) else value
            parts.append(generate(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()}))
        longest = max(part.shape[1] for part in parts)
        return torch.cat([torch.nn.functional.pad(part, (0, longest - part.shape[1]), value=padding) for part in parts])
    return call
'''


@dataclass(frozen=True)
class Generation(LibraryObject):
    prompts: int
    rows: int
    """With beams and repeats."""
    prompt_length: int
    length: int
    layers: tuple[tuple[int, float], ...]
    """The bytes of one token of one row in each layer of the cache, and the most tokens that the layer keeps."""
    row_bytes: int
    """What else a row takes: the keys of its encoded input, and scores."""
    padding: int | None
    """None if the prompts cannot be split."""
    is_sampled: bool
    is_plain_cache: bool
    functions: tuple[str, ...]
    stage: Stage = "generation"

    def cache_bytes(self, rows: int, length: int) -> int:
        return rows * sum(count * int(min(length, most)) for count, most in self.layers)

    def _needed(self, rows: int, length: int) -> float:
        """One layer's keys and values are there twice while they grow."""
        return self.cache_bytes(rows, length) * (1 + 2 / len(self.layers)) + rows * self.row_bytes

    def _fitting(self, peak: MemoryPeak) -> tuple[int, int]:
        """The prompts that fit at this length, and the new tokens that fit with all prompts."""
        evidence = peak.evidence
        fixed = max(peak.parts.parameters, evidence.trace.devices[peak.device].start or 0)
        room = thresholds.CACHE_HEADROOM * ((evidence.capacity(peak.device) or 0) - fixed)
        lengths = range(self.length, self.prompt_length, -max(1, self.length // 500))
        length = next((length for length in lengths if self._needed(self.rows, length) <= room), self.prompt_length)
        return max(0, int(self.prompts * room / self._needed(self.rows, self.length))), length - self.prompt_length

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        places = tuple(f" (in {function})" for function in self.functions)
        own = [
            cause for cause in causes if (cause.finding.holder or "").endswith(places) and cause.library_object is None
        ]
        device = evidence.short_device or next((cause.finding.device for cause in own), None)
        peak = peak_of(evidence, device) if device else None
        count = self.cache_bytes(self.rows, self.length)
        if peak is None or not count or self not in library_objects_of(peak):
            return [cause for cause in causes if cause not in own] if count else causes
        is_short = evidence.is_short(peak.device)
        if is_short and self._fitting(peak)[0] >= self.prompts:  # Something else is too large.
            return [cause for cause in causes if cause not in own]
        message = (
            f"The key-value cache of `generate()` takes {size(self.cache_bytes(1, 1))} for each token of each row. "
            f"With {plural(self.rows, 'row')} of up to {self.length:,} tokens, that is {size(count)}. It is released "
            "when `generate()` returns."
        )
        severity: Severity = "problem" if is_short else "note"
        site = peak.site
        finding = evidence.finding("key-value-cache", severity, message, device=peak.device, site=site, count=count)
        others = [cause for cause in causes if cause not in own and cause.kind != "oversized-temporary"]
        return [Cause("library", finding, site, library_object=self), *others]

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        peak = peak_of(evidence, cause.finding.device) if cause.library_object is self else None
        if peak is None:
            return None
        if cause.finding.severity != "problem":
            return Advice(words="This is normal. It is smaller with fewer prompts at a time, or fewer new tokens.")
        prompts, tokens = self._fitting(peak)
        fits = [f"about {plural(prompts, 'prompt')} at a time at this length"] if prompts else []
        if tokens:
            fits.append(f"about `max_new_tokens={tokens}` with {plural(self.prompts, 'prompt')}")
        if fits:
            words = f"After {peak.editor.written('%gpufree')}, there is room for {', or for '.join(fits)}."
        else:
            words = "There is no room for this length."
        counts = [max(1, prompts * share // 4) for share in (4, 3, 2, 1, 0)] if prompts else []
        asked = (library.fewer_rows(peak, counts) for library in library_objects_of(peak) if counts)
        smaller = next((advice for advice in asked if advice is not None), Advice())
        offloaded = self._offloaded(peak) if not smaller.changes else []
        return Advice([*smaller.changes, *offloaded], f"{smaller.words} {words}".strip())

    def fewer_rows(self, peak: MemoryPeak, sizes: Sequence[int]) -> Advice | None:
        if any(getattr(library, "stage", self.stage) != self.stage for library in library_objects_of(peak)):
            return None  # A trainer makes the batches.
        scale = self.prompts / max(self.prompts, sizes[0], peak.batch or 1) if sizes[0] >= self.prompts else 1
        counts = [math.ceil(self.prompts / math.ceil(self.prompts / max(1, int(rows * scale)))) for rows in sizes]
        counts = [rows for rows in dict.fromkeys(counts) if rows < self.prompts]
        changes = [found for rows in counts for found in self._in_parts(peak, rows)]
        return Advice(changes, f"Generate for {counts[0]:,} prompts at a time." if counts and not changes else "")

    def _in_parts(self, peak: MemoryPeak, rows: int) -> list[Change]:
        if (statement := peak.statement) is None:
            return []
        reason = f"`generate()` had {self.prompts:,} prompts at once. Now it takes {rows:,} at a time."
        caveat = "Sampling then draws other random numbers." if self.is_sampled else ""
        calls = calls_in(statement.node, "generate")
        if len(calls) == 1 and self.padding is not None:
            parts = f"in_parts({statement.code(calls[0].func)}, {rows}, {self.padding})"
            edit = peak.editor.replace(statement, statement.rewritten({calls[0].func: parts}))
            return change("in-pieces", "slower", reason, peak.editor.at_top(_IN_PARTS), edit, caveat=caveat)
        keywords = (keyword for call in all_calls(statement.node) for keyword in call.keywords)
        batches = [keyword.value for keyword in keywords if keyword.arg == "batch_size"]  # Of a pipeline.
        code = statement.rewritten({batches[0]: str(rows)}) if len(batches) == 1 else None
        return change("in-pieces", "numbers", reason, peak.editor.replace(statement, code), caveat=caveat)

    def _offloaded(self, peak: MemoryPeak) -> list[Change]:
        wanted = (Maker(("generate",)), {"cache_implementation": '"offloaded"'})
        reason = "The cache now waits on the CPU, and one layer at a time comes to the GPU."
        edits = set_arguments(peak.evidence, wanted) if self.is_plain_cache and peak.on_gpu else [None]
        return change("offload-cache", "slower", reason, *edits, caveat="That keeps the cache on the CPU, and is slow.")


def read(running: Running) -> list[Generation]:
    calls = running.calls("transformers.generation")
    outer = next((names for function, names in calls if function == "generate"), {})
    inner = next((names for _, names in calls[::-1] if "model_kwargs" in names and "generation_config" in names), {})
    prompts, config = outer.get("inputs_tensor"), outer.get("generation_config")
    if prompts is None or config is None or "input_ids" not in outer or not inner:
        return []
    cache = next(
        (argument for argument in inner["model_kwargs"].values() if is_a(argument, "transformers", "Cache")), None
    )
    rows = len(prompts) * max(config.num_beams or 1, config.num_return_sequences or 1)
    encoded = layers_of(getattr(cache, "cross_attention_cache", None))
    row_bytes = sum((layer.keys.nbytes + layer.values.nbytes) // len(layer.keys) for layer in filled(encoded))
    vocabulary = getattr(outer["self"].config.get_text_config(decoder=True), "vocab_size", 0)
    keeps_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    kept = config.max_length if keeps_scores else 0
    tensors = [tensor for tensor in outer.get("kwargs", {}).values() if torch.is_tensor(tensor)]
    is_split = not config.return_dict_in_generate and all(tensor.shape[:1] == (len(prompts),) for tensor in tensors)
    padding = config.pad_token_id if config.pad_token_id is not None else config.eos_token_id
    pad_token = padding[0] if isinstance(padding, list) and padding else padding or 0
    return [
        Generation(
            name=running.name_of(outer["self"]),
            prompts=len(prompts),
            rows=rows,
            prompt_length=outer["input_ids"].shape[-1],
            length=config.max_length,
            layers=_layer_sizes(layers_of(getattr(cache, "self_attention_cache", cache)), _configured(outer["self"])),
            row_bytes=row_bytes + 4 * vocabulary * (3 + kept),
            padding=pad_token if is_split and not outer.get("streamer") else None,
            is_sampled=bool(config.do_sample),
            is_plain_cache=config.cache_implementation in (None, "dynamic"),
            functions=tuple(
                function for function, _ in running.calls("transformers") if function not in ("evaluation_loop",)
            ),
        )
    ]


def layers_of(cache: Any) -> list[Any]:
    """Those that keep keys. A recurrent layer keeps a state of fixed size."""
    return [layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "keys")]


def filled(layers: Sequence[Any]) -> list[Any]:
    return [layer for layer in layers if torch.is_tensor(layer.keys) and layer.keys.dim() == 4 and layer.keys.numel()]


def _configured(model: Any) -> int:
    """The bytes of one token in one layer, going by the config. 0 if that does not say."""
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None)
    width = getattr(config, "head_dim", None) or (heads and getattr(config, "hidden_size", 0) // heads)
    return int(2 * (getattr(config, "num_key_value_heads", None) or heads or 0) * (width or 0) * model.dtype.itemsize)


def _layer_sizes(layers: Sequence[Any], count: int) -> tuple[tuple[int, float], ...]:
    """A layer that has not run yet is taken to be like the last that has, or else to have `count` bytes."""
    found = []
    for layer in layers:
        if filled([layer]):
            for_all_rows = sum(part.nbytes // part.shape[-2] for part in (layer.keys, layer.values))
            count = for_all_rows // len(layer.keys)
        found.append((count, getattr(layer, "sliding_window", None) or math.inf))
    return tuple(found) if count else ()
