"""Sizes and counts as people read them."""

from collections.abc import Iterable, Sequence

KiB, MiB, GiB = 2**10, 2**20, 2**30


def size(count: float | None) -> str:
    if count is None:
        return "unknown"
    if abs(count) < 1000:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        count /= 1024
        if abs(count) < 999.5:
            break
    return f"{count:.{0 if abs(count) >= 99.95 else 1}f} {unit}"


def sizes_apart(one: int, other: int) -> tuple[str, str]:
    """With more digits, where two different sizes would read the same."""
    if one == other or size(one) != size(other):
        return size(one), size(other)
    unit = size(one).partition(" ")[2]
    scale = 1024 ** ("B", "KiB", "MiB", "GiB", "TiB", "PiB").index(unit)
    for digits in (2, 3):
        if (first := f"{one / scale:.{digits}f}") != (second := f"{other / scale:.{digits}f}"):
            return f"{first} {unit}", f"{second} {unit}"
    return f"{one:,} B", f"{other:,} B"


def percent(part: int, whole: int) -> str:
    """Only nothing reads as 0%, and only all as 100%."""
    for digits in (2 if 0 < 100 * part < whole else 0, 1, 2, 3, 4):
        if float((text := f"{part / whole:.{digits}%}")[:-1]) not in (0, 100) or part in (0, whole):
            return text
    return "under 0.0001%" if 2 * part < whole else "over 99.9999%"


def request_in_words(requested: int, free: int | None) -> str:
    """What follows "it asked for"."""
    if free is None:
        return size(requested)
    asked, left = sizes_apart(requested, free)
    if requested <= free < requested + 20 * MiB:
        return f"{asked} with {left} free, but the allocator takes memory in larger blocks"
    return f"{asked} with {left} free"


def signed(count: int) -> str:
    return f"{'-' if count < 0 else '+'}{size(abs(count))}"


def amount(count: int) -> str:
    """A number of parameters: 950, 12.3k, 124M."""
    for limit, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= limit * 0.9995:
            return f"{count / limit:.3g}{suffix}"
    return str(count) if count else ""


def shape(sizes: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, sizes))})"


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def listing(words: list[str], most: int = 3) -> str:
    """Join as 'a, b and c', or as 'a, b, c and 2 more'."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(names: Iterable[str], most: int = 3) -> str:
    """A listing of names from the user's code."""
    return listing([f"`{name}`" for name in names], most)


def as_opening(words: str) -> str:
    """`str.capitalize` would lower the rest, which may be code."""
    return words[:1].upper() + words[1:]


def as_continuation(words: str) -> str:
    return words[:1].lower() + words[1:]


def assuming(assumptions: Sequence[str]) -> str:
    """One sentence without its full stop, the same wherever a verdict rests on them."""
    return f"That assumes that {', and that '.join(assumptions[:3])}" + (", and more" if assumptions[3:] else "")
