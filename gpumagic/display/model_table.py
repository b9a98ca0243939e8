"""What each usual job needs, for one language model on one GPU."""

from dataclasses import dataclass

from gpumagic.display import html, text
from gpumagic.display.shown import Shown
from gpumagic.record.units import size


@dataclass(frozen=True)
class Job:
    """`peak` is with one row. It and `largest` are None where they are unknown, and `obstacle` then says why."""

    task: str
    bits: int
    peak: int | None = None
    largest: int | None = None
    obstacle: str | None = None

    @property
    def fits(self) -> bool | None:
        return None if self.largest is None else self.largest > 0


@dataclass(frozen=True, repr=False)
class ModelFit(Shown):
    model: str
    gpu: str
    room: int
    tokens: int
    jobs: tuple[Job, ...]
    notes: tuple[str, ...]

    @property
    def verdict(self) -> str:
        return f"Predicted for `{self.model}` on {self.gpu}, with {self.tokens:,} tokens in each row"

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return [("job", "bits", "peak with 1 row", "largest batch"), *map(self._row, self.jobs)]

    def _row(self, job: Job) -> tuple[str, ...]:
        bits = f"{job.bits} (optimizer)" if job.task == "full training" and job.bits < 16 else str(job.bits)
        if job.peak is None:
            return job.task, bits, "unknown" if job.obstacle else "…", ""
        short = f"{size(job.peak - self.room)} short" if job.peak > self.room else "just too large"
        return job.task, bits, size(job.peak), f"{job.largest:,}" if job.fits else f"does not fit: {short}"

    @property
    def remarks(self) -> list[str]:
        return [*dict.fromkeys(job.obstacle for job in self.jobs if job.obstacle), *self.notes]

    def _text(self) -> str:
        notes = [line for note in self.remarks for line in text.paragraph(note)]
        return text.joined([[self.verdict], text.table(self.rows, right=[2]), notes])

    def _repr_html_(self) -> str:
        return html.render("model_fit.html", fit=self)
