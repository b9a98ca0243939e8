"""Whether a run kept within `--limit`."""

from gpumagic.display.host_outline import host_verdict
from gpumagic.record.report import HOST, Record
from gpumagic.record.units import assuming, size, sizes_apart


def excess(record: Record, limit: int, has_failed: bool, needed: int | None) -> str | None:
    """Why the limit is not known to hold. It is for each GPU that was used, and without one for the host."""
    if record.failure and needed:
        amount, allowed = sizes_apart(needed, limit)
        return f"It runs out of memory on {record.failure.device}. It needs {amount}, and the limit is {allowed}."
    peaks = _peaks(record)
    place, peak = max(peaks.items(), key=lambda pair: pair[1] or 0, default=("", None))
    if peak is not None and peak > limit:
        used, allowed = sizes_apart(peak, limit)
        return f"The peak of {used} {place} is over the limit of {allowed}, by {size(peak - limit)}."
    if record.failure:
        return f"It runs out of memory on {record.failure.device}, so it does not keep within {size(limit)}."
    if record.assumptions:
        return (
            f"It is not known to keep within {size(limit)}. The peak is {size(peak)}. {assuming(record.assumptions)}."
        )
    is_known = peaks and None not in peaks.values() and record.is_complete and not (has_failed or record.error)
    return None if is_known else f"The peak is not known, so the limit of {size(limit)} cannot be checked."


def _peaks(record: Record) -> dict[str, int | None]:
    gpus = {name: device for name, device in record.devices.items() if name != HOST}
    peaks = {f"on {name}": device.peak if device.exact else None for name, device in (gpus or record.devices).items()}
    large = [children for children in record.children if children.is_large]
    peaks |= {f"on GPUs in {children.label}": children.gpu_peak for children in large if children.gpu_peak}
    if not gpus and host_verdict(record) and (host := record.devices.get(HOST)) and host.rss:
        peaks["in host memory above the start"] = (
            host.rss.peak - host.rss.start + sum(children.rise for children in large)
        )
    return peaks
