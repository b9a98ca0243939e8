"""Which GPUs to simulate."""

import dataclasses
import re
from dataclasses import dataclass

from gpumagic.record.units import GiB, MiB

DEFAULT_CONTEXT = 500 * MiB
MOST_GPUS = 16
_UNITS = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": 2**10,
    "mib": MiB,
    "gib": GiB,
    "tib": 2**40,
}
# The GiB that PyTorch reports as the total, which is less than the box says, the compute capability, and the MiB of
# the context. The T4, L4, RTX3060, RTX4090, RTX5090, A100 and H100 go by posted out-of-memory messages. For the others
# the figures are estimates, the context from the number of multiprocessors. Of several sizes, the first is the default.
_KNOWN = {
    "GTX1080Ti": (10.91, (6, 1), 150),
    "P100": (15.89, (6, 0), 290),
    "V100": (15.77, (7, 0), 360),
    "V100-32GB": (31.73, (7, 0), 360),
    "T4": (14.56, (7, 5), 125),
    "GTX1650": (3.81, (7, 5), 90),
    "RTX2060": (5.78, (7, 5), 120),
    "RTX2060-12GB": (11.75, (7, 5), 130),
    "RTX2080Ti": (10.75, (7, 5), 200),
    "A100": (39.49, (8, 0), 500),
    "A100-80GB": (79.15, (8, 0), 500),
    "A800": (79.15, (8, 0), 500),
    "A800-40GB": (39.49, (8, 0), 500),
    "A30": (23.5, (8, 0), 290),
    "A10": (21.98, (8, 6), 300),
    "A40": (44.35, (8, 6), 330),
    "A4000": (15.73, (8, 6), 210),
    "A5000": (23.68, (8, 6), 260),
    "A6000": (47.53, (8, 6), 330),
    "RTX3050": (7.78, (8, 6), 130),
    "RTX3060": (11.63, (8, 6), 150),
    "RTX3060Ti": (7.78, (8, 6), 180),
    "RTX3070": (7.78, (8, 6), 200),
    "RTX3070Ti": (7.78, (8, 6), 210),
    "RTX3080": (9.77, (8, 6), 280),
    "RTX3080-12GB": (11.76, (8, 6), 280),
    "RTX3080Ti": (11.76, (8, 6), 320),
    "RTX3090": (23.68, (8, 6), 320),
    "RTX3090Ti": (23.68, (8, 6), 330),
    "RTX4050": (5.67, (8, 9), 120),
    "RTX4060": (7.75, (8, 9), 140),
    "RTX4060Ti": (7.75, (8, 9), 170),
    "RTX4060Ti-16GB": (15.7, (8, 9), 170),
    "RTX4070": (11.72, (8, 9), 210),
    "RTX4070Super": (11.72, (8, 9), 240),
    "RTX4070Ti": (11.72, (8, 9), 250),
    "RTX4070TiSuper": (15.69, (8, 9), 270),
    "RTX4080": (15.69, (8, 9), 310),
    "RTX4080Super": (15.69, (8, 9), 320),
    "RTX4090": (23.52, (8, 9), 500),
    "RTX6000Ada": (47.5, (8, 9), 520),
    "L4": (22.03, (8, 9), 230),
    "L40": (44.39, (8, 9), 520),
    "L40S": (44.39, (8, 9), 520),
    "H100": (79.19, (9, 0), 720),
    "H100NVL": (93.09, (9, 0), 720),
    "H20": (95.0, (9, 0), 460),
    "H200NVL": (139.7, (9, 0), 720),
    "H200": (139.7, (9, 0), 720),
    "RTX5060": (7.53, (12, 0), 150),
    "RTX5060Ti": (7.53, (12, 0), 170),
    "RTX5060Ti-16GB": (15.47, (12, 0), 170),
    "RTX5070": (11.5, (12, 0), 210),
    "RTX5070Ti": (15.47, (12, 0), 280),
    "RTX5080": (15.47, (12, 0), 320),
    "RTX5090": (31.37, (12, 0), 590),
    "RTXPRO6000": (94.97, (12, 0), 650),
    "B200": (178.35, (10, 0), 750),
}
_ALIASES = {"a10g": "a10", "rtxa4000": "a4000", "rtxa5000": "a5000", "rtxa6000": "a6000", "1080ti": "gtx1080ti"}
_DECORATION = r"nvidia|tesla|geforce|sxm\d?|pcie|hbm\d?e?|blackwell|generation|server|workstation|edition|max-q|lhr|gpu"
_MEMORY = r"(?<![a-z\d])(\d+) ?gb\b"


@dataclass(frozen=True)
class GpuModel:
    name: str
    capacity: int
    capability: tuple[int, int] = (8, 6)
    context: int = DEFAULT_CONTEXT

    @property
    def room(self) -> int:
        return self.capacity - self.context

    @property
    def kernels(self) -> tuple[bool, bool]:
        """GPUs that agree in this need the same memory: whether it has flash attention, and the larger workspace."""
        return self.capability >= (8, 0), self.capability >= (9, 0)


def known_gpus() -> list[GpuModel]:
    return [
        GpuModel(name, int(gibibytes * GiB), capability, context * MiB)
        for name, (gibibytes, capability, context) in _KNOWN.items()
    ]


def parse_size(text: str) -> int | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    if found and found[2] in _UNITS:
        return int(float(found[1]) * _UNITS[found[2]])
    return 0 if text.strip() == "0" else None


def parse_gpus(text: str) -> tuple[GpuModel, ...]:
    """From `24GiB`, `2x11GiB`, `T4x2`, `T4,A10`, `NVIDIA A100-SXM4-80GB` and the like."""
    gpus: list[GpuModel] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(?:(\d+)\s*[xX*]\s*)?(.*?)(?:\s*[xX*]\s*(\d{1,2}))?\s*", part, re.DOTALL)
        times, name = (int(found[1] or 1) * int(found[3] or 1), found[2]) if found else (1, part)
        if not 1 <= times <= MOST_GPUS - len(gpus):
            raise ValueError(f"`{text}` is not from 1 to {MOST_GPUS} GPUs. Use a count in that range.")
        gpus += [_gpu(name)] * times
    return tuple(gpus)


def _gpu(name: str) -> GpuModel:
    if size := parse_size(name):
        return GpuModel(name, size)
    words = name.lower().replace("_", " ")
    memory = re.search(_MEMORY, words) or re.search(r"(?<=[av]100)(\d\d)gb", words)
    key = re.sub(rf"{_DECORATION}|[- ]", "", words.replace(memory[0], "") if memory else words)
    key = _ALIASES.get(key, f"rtx{key}" if key[:1].isdigit() else key)
    versions = [gpu for gpu in known_gpus() if gpu.name.lower().partition("-")[0] == key.replace("laptop", "")]
    if "laptop" in key and versions and not memory and "4050" not in key:  # That one exists only in laptops.
        raise ValueError(f"A laptop's GPU has less memory than its name suggests. Add that, as in `{name} 8GB`.")
    if not versions:
        raise ValueError(
            f"`{name}` is not a known GPU or a size such as 24GiB. The known GPUs are {', '.join(_KNOWN)}."
        )
    if memory is None:
        return versions[0]
    wanted = int(memory[1]) * GiB
    same = (gpu for gpu in versions if 0.9 * wanted < gpu.capacity <= wanted)
    return next(same, dataclasses.replace(versions[0], name=name, capacity=int(0.965 * wanted)))
