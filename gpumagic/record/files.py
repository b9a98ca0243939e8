"""Read a saved report, and say exactly what is wrong with one that cannot be read."""

import json
from pathlib import Path
from typing import Any

from gpumagic.record.codec import MalformedError, decode
from gpumagic.record.report import CATEGORIES, FORMAT, Record
from gpumagic.record.units import MiB, size

LARGEST_FILE = 32 * MiB
_SAVE_AGAIN = "Run the cell again with `%%gpumem --save FILE.json`."


def read_record(path: Path) -> Record:
    with path.open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise ValueError(
            f"{path} is too large: a saved report is at most {size(LARGEST_FILE)}. Check that this is the right file."
        )
    data = _parse(content, path)
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError(f"{path} is not a gpumagic report, or is damaged: it has no format number. {_SAVE_AGAIN}")
    try:
        version = decode(int, data["format"], "report.format")
        if version > FORMAT:
            raise ValueError(
                f"{path} is too new: it has format {version}, and this gpumagic reads up to {FORMAT}. "
                "Upgrade gpumagic to open it."
            )
        return _checked(decode(Record, data))
    except RecursionError:
        raise ValueError(f"{path} is damaged: it is nested too deeply. {_SAVE_AGAIN}") from None
    except MalformedError as error:
        raise ValueError(f"{path} is damaged: {error}. {_SAVE_AGAIN}") from None


def _parse(content: bytes, path: Path) -> Any:
    if content.startswith(b"\x80") or content.lstrip().startswith(b"<"):
        raise ValueError(f"{path} is not JSON. Reports saved as .html or .pickle cannot be read back. {_SAVE_AGAIN}")
    try:
        return json.loads(content)  # Given bytes, json detects UTF-8, -16 and -32, with or without a BOM.
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON ({error})" if content.strip() else "it is empty"
        raise ValueError(f"{path} is damaged: {cause}. {_SAVE_AGAIN}") from None


def _checked(record: Record) -> Record:
    if record.format < 1:
        raise MalformedError("report.format should be 1 or more")
    if record.baseline:
        _checked(record.baseline.report)
    for name, device in record.devices.items():
        if device.at_peak and device.at_peak.total != device.peak:
            raise MalformedError(f"the parts of the peak on {name} do not add up to it")
        if device.at_peak and device.fullest_seen is None:
            raise MalformedError(f"{name} has the parts of its peak, but no fullest moment")
        if (device.lines or device.modules) and device.fullest_seen is None:
            raise MalformedError(f"{name} has lines or modules, but no fullest moment")
        if any(len(point.parts) != len(CATEGORIES) for point in device.timeline.detail):
            raise MalformedError(f"a point in the timeline of {name} does not have {len(CATEGORIES)} parts")
    for shares in (entry.modules for entry in (*record.devices.values(), record.failure) if entry):
        if any(share.depth > position for position, share in enumerate(shares)):
            raise MalformedError("a module lies deeper than the modules before it allow")
    return record
