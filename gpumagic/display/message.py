"""What an action did: a headline, details and warnings."""

from dataclasses import dataclass

from gpumagic.display import html, text
from gpumagic.display.shown import Shown


@dataclass(frozen=True, repr=False)
class Message(Shown):
    headline: str
    details: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def _text(self) -> str:
        sentences = (self.headline, *self.details, *(f"Warning: {warning}" for warning in self.warnings))
        return text.joined([[line for sentence in sentences for line in text.paragraph(sentence)]])

    def _repr_html_(self) -> str:
        return html.render("message.html", message=self)
