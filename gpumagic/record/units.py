"""Sizes and counts as people read them."""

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
