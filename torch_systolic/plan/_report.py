"""A plan's findings, with the forms in which they can be shown."""

import dataclasses
import json

from torch_systolic.plan import _html, _text
from torch_systolic.plan._findings import Findings

# Goes up when a field is removed or changes its meaning.
FORMAT_VERSION = 1


class Report(Findings):
    """What a plan finds. `str()` gives the page for a terminal."""

    def json(self) -> str:
        summary = {"format_version": FORMAT_VERSION, "fits": self.fits, "estimated_seconds": self.estimated_seconds}
        return json.dumps(summary | dataclasses.asdict(self), indent=2) + "\n"

    def html(self) -> str:
        return _html.page(self)

    def __str__(self) -> str:
        return _text.page(self)
