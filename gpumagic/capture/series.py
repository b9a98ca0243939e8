"""A timeline of counters that stays small however long the cell runs."""

from gpumagic.record.report import Sample

_MOST = 128


class Series:
    """Whenever it is full, neighbours merge, and each later sample covers twice as many readings."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._stride = 1
        self._pending = 0
        self._last: tuple[int | None, int] = (None, 0)
        self._high: int | None = None

    def add(self, step: int | None, level: int, high: int | None) -> None:
        self._last = (step, level)
        if high is not None:
            self._high = max(high, self._high or 0)
        self._pending += 1
        if self._pending >= self._stride:
            self._flush()

    def samples(self) -> list[Sample]:
        if self._pending:
            self._flush()
        return self._samples

    def _flush(self) -> None:
        self._samples.append(Sample(*self._last, self._high))
        self._pending, self._high = 0, None
        if len(self._samples) >= _MOST:
            pairs = zip(self._samples[::2], self._samples[1::2], strict=True)
            self._samples = [Sample(b.step, b.bytes, max(a.high or 0, b.high or 0) or None) for a, b in pairs]
            self._stride *= 2
