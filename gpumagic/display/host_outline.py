"""What a report says of the host: the process as a whole, and its children."""

from gpumagic.record.report import HOST, Record
from gpumagic.record.units import size

HEADINGS = ("host memory", "start", "peak", "end", "GPU peak")


def host_verdict(record: Record) -> str:
    """The headline, where the process or its children grew by much more than the tensors did."""
    tensors = max(((device.peak or 0) - (device.start or 0) for device in record.devices.values()), default=0)
    large = [children for children in record.children if children.is_large]
    own = record.host_growth or 0
    chief = max(large, key=lambda group: group.rise + (group.gpu_peak or 0), default=None)
    theirs = sum(children.rise + (children.gpu_peak or 0) for children in large)
    if own + theirs <= 2 * tensors:
        return ""
    if chief and theirs > own:
        gpu = f" and {size(chief.gpu_peak)} on GPUs" if chief.gpu_peak else ""
        return f"Peak {size(chief.peak)} of host memory{gpu} in {chief.label}, outside this process"
    host = record.devices.get(HOST)
    if host is None or host.rss is None:
        return ""
    rise, part = host.rss.peak - host.rss.start, (host.peak or 0) - (host.start or 0)
    tensors_part = f"Tensors are only {size(part)} of that rise" if part else "None of that rise is tensors"
    return f"Host memory rose by {size(rise)}, to {size(host.rss.peak)}. {tensors_part}"


def host_rows(record: Record) -> list[tuple[str, ...]]:
    """With the headings. Empty where the tensors tell the whole story."""
    host = record.devices.get(HOST)
    if host is None or host.rss is None or not (record.host_growth or record.children):
        return []
    rows: list[tuple[str, ...]] = [
        HEADINGS,
        ("this process (RSS)", *map(size, (host.rss.start, host.rss.peak, host.rss.end)), ""),
        ("of that, tensors", *map(size, (host.start, host.peak, host.end)), ""),
    ]
    for children in record.children:
        gpu = "not listed" if children.gpu_peak is None else size(children.gpu_peak)
        rows.append((children.label, size(children.start), f"≥ {size(children.peak)}", size(children.end), gpu))
    has_gpu = any(group.gpu_peak is not None for group in record.children)
    return rows if has_gpu else [row[:-1] for row in rows]
