"""Use fewer bytes for each number."""

import ast

from gpumagic.diagnose import shapes
from gpumagic.diagnose.program import as_receiver, calls_in
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.library_object import ask
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.units import size


def from_float64(peak: MemoryPeak) -> Advice:
    wide = [form for form in (*peak.tensors, peak.request) if form and form.dtype == "float64"]
    if 3 * shapes.total_bytes(wide) < peak.demand and not any(form.dtype == "float64" for form in peak.inputs):
        return Advice()
    return Advice(
        words="These tensors are float64, as NumPy makes them. `.float()` on the data and the model halves them."
    )


def widened_weights(peak: MemoryPeak) -> Advice:
    """The failed request is a float32 copy of a half-precision weight, outside any forward pass."""
    evidence, halves = peak.evidence, ("bfloat16", "float16")
    weights = (storage.form for storage in evidence.census.storages if storage.role == "parameters" and storage.form)
    is_twice = any(form.dtype in halves and 2 * form.bytes == peak.requested for form in weights)
    is_weights = 2 * peak.parts.parameters >= peak.demand and peak.site.phase is None and peak.call is None
    if not (is_twice and is_weights and peak.weight_dtypes["float32"] and peak.statement):
        return Advice()
    return Advice(
        words=f"`{peak.statement.source.text}` is converting the 16-bit weights to float32, which doubles them. "
        "Leave that step out, or keep it to the few layers that need it."
    )


def half_weights(peak: MemoryPeak) -> Advice:
    """Only for inference: training in half precision alone loses small updates."""
    is_much = peak.on_gpu and 2 * peak.weights >= peak.demand
    if is_much and (own := ask(peak, lambda library: library.half_weights(peak))):
        return own
    evidence, wide = peak.evidence, peak.weight_dtypes["float32"]
    lines = sorted(site.line for site in evidence.activity.sites_where("moves") if site.line)
    statement = evidence.program.in_cell(lines[0]) if lines else None
    trains = peak.is_training or peak.parts.gradients or any(evidence.program.calls("backward"))
    if not is_much or trains or 2 * wide < peak.weight_dtypes.total() or not wide:
        return Advice()
    moves = calls_in(statement.node, "to", "cuda") if statement else []
    model = moves[0].func.value if len(moves) == 1 and isinstance(moves[0].func, ast.Attribute) else None
    if statement and model:
        code = statement.rewritten({model: f"{as_receiver(statement, model)}.to(torch.bfloat16)"})
    else:
        code = None
    edit = peak.editor.replace(statement, code) if statement else None
    facts = f"The weights take {'' if moves else 'at least '}{size(wide)} in float32, and half of that in bfloat16."
    changes = change("half-weights", "numbers", facts, edit, saves=wide // 2, caveat="That changes the numbers.")
    return Advice(
        changes, facts if changes else f"{facts} Load them with `dtype=torch.bfloat16`, which changes the numbers."
    )


def autocast(peak: MemoryPeak) -> Advice:
    call = peak.call
    forms = [form for _, form in peak.evidence.activity.forms]
    statement = peak.evidence.program.at(*call.stack[-1]) if call and call.stack else None
    is_wide = bool(forms) and not any(form.dtype in ("float16", "bfloat16", "float64") for form in forms)
    if not peak.on_gpu or statement is None or not is_wide or 2 * peak.per_batch < peak.demand:
        return Advice()
    if peak.evidence.shortage and peak.evidence.shortfall > peak.per_batch / 2:  # Half would not be enough.
        return Advice()
    if own := ask(peak, lambda library: library.mixed_precision(peak)):
        return own
    edit = peak.editor.wrap(statement, 'with torch.autocast("cuda", dtype=torch.bfloat16):')
    reason = "The activations were float32. With mixed precision most are bfloat16."
    return Advice(change("mixed-precision", "numbers", reason, edit, caveat="Mixed precision changes the numbers."))
