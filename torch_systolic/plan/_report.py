"""A plan's findings, with the forms in which they can be shown."""

import dataclasses
import json

from torch_systolic.plan import _charts, _html, _sections, _text
from torch_systolic.plan._findings import Findings

# Goes up when a field is removed or changes its meaning.
FORMAT_VERSION = 1


class Report(Findings):
    """What a plan finds. `str()` gives the page for a terminal."""

    def json(self) -> str:
        derived = "fits", "verdict", "estimated_seconds", "share_range"
        summary = {"format_version": FORMAT_VERSION} | {name: getattr(self, name) for name in derived}
        return json.dumps(summary | dataclasses.asdict(self), indent=2) + "\n"

    def html(self) -> str:
        return _html.page(_sections.page_of(self), _charts.of(self))

    def __str__(self) -> str:
        return _text.page(_sections.page_of(self))
