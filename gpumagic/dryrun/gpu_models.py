"""Which cards to simulate."""

import re
from dataclasses import dataclass

from gpumagic.record.units import GiB, MiB

DEFAULT_CONTEXT = 500 * MiB
MOST_CARDS = 16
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
# The GiB that PyTorch reports as the total, which is less than the box says, and the compute capability.
_KNOWN = {
    "GTX1080Ti": (10.91, (6, 1)),
    "P100": (15.89, (6, 0)),
    "V100": (15.77, (7, 0)),
    "V100-32GB": (31.73, (7, 0)),
    "T4": (14.56, (7, 5)),
    "RTX2080Ti": (10.75, (7, 5)),
    "A100": (39.39, (8, 0)),
    "A100-80GB": (79.15, (8, 0)),
    "A10": (21.98, (8, 6)),
    "A40": (44.35, (8, 6)),
    "A6000": (47.53, (8, 6)),
    "RTX3060": (11.76, (8, 6)),
    "RTX3080": (9.77, (8, 6)),
    "RTX3090": (23.68, (8, 6)),
    "RTX4090": (23.64, (8, 9)),
    "L4": (21.95, (8, 9)),
    "L40S": (44.39, (8, 9)),
    "H100": (79.1, (9, 0)),
    "H200": (139.7, (9, 0)),
}
_ALIASES = {"a10040gb": "a100", "v10016gb": "v100", "h10080gb": "h100", "a10g": "a10", "1080ti": "gtx1080ti"}


@dataclass(frozen=True)
class CardModel:
    name: str
    capacity: int
    capability: tuple[int, int] = (8, 6)


def parse_size(text: str) -> int | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    return (
        int(float(found[1]) * _UNITS[found[2]]) if found and found[2] in _UNITS else 0 if text.strip() == "0" else None
    )


def parse_cards(text: str) -> tuple[CardModel, ...]:
    """From `24GiB`, `2x11GiB`, `T4,A10` and the like."""
    cards: list[CardModel] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(?:(\d+)\s*[xX*]\s*)?(.*?)\s*", part, re.DOTALL)
        times, name = (int(found[1] or 1), found[2]) if found else (1, part)
        if not 1 <= times <= MOST_CARDS - len(cards):
            raise ValueError(f"`{text}` is not from 1 to {MOST_CARDS} cards. Use a count in that range.")
        cards += [_card(name)] * times
    return tuple(cards)


def _card(name: str) -> CardModel:
    if size := parse_size(name):
        return CardModel(name, size)
    key = re.sub(r"[-_ ]|^(nvidia|tesla|geforce)+", "", name.lower())
    for known, (gibibytes, capability) in _KNOWN.items():
        if known.lower().replace("-", "") == _ALIASES.get(key, key):
            return CardModel(known, int(gibibytes * GiB), capability)
    raise ValueError(f"`{name}` is not a known card or a size such as 24GiB. The known cards are {', '.join(_KNOWN)}.")
