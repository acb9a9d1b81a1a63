"""`torch.tpu.explain()` and TORCH_TPU_EXPLAIN."""

import atexit
import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterator

from torch_systolic import _C
from torch_systolic._runtime import events, origins
from torch_systolic._runtime.explain import history
from torch_systolic._runtime.origins import Line

_VERBS = {
    "compiler": "compiled",
    "disk": "loaded from disk",
    "shared tier": "loaded from the shared tier",
    "dry run": "left out by a dry run",
}


@dataclasses.dataclass(frozen=True)
class Compilation:
    """A program that was needed and was not in memory."""

    number: int
    """Counts the process's programs from 1."""
    source: str
    """One of "compiler", "disk", "shared tier" and "dry run"."""
    seconds: float
    line: Line
    """The user's line that forced it."""
    is_padded: bool
    """Whether it serves a whole bucket of sizes."""
    difference: str
    """How it differs from the nearest earlier program."""
    reason: str
    """The rule that ended it, such as "read" or "loop: state"."""

    def __str__(self) -> str:
        padded = ", padded to a bucket of sizes," if self.is_padded else ""
        how = f"{_VERBS[self.source]} in {self.seconds:.2f} s"
        return f"program {self.number}{padded} was {how}, forced by {self.line} ({self.reason})\n  {self.difference}"


@dataclasses.dataclass
class Report:
    """It fills as the work runs. Print it for a summary."""

    compilations: list[Compilation] = dataclasses.field(default_factory=list)
    """Each program that was not in memory, whether it was compiled or loaded."""
    launches: int = 0
    host_reads: collections.Counter[Line] = dataclasses.field(default_factory=collections.Counter)
    fallbacks: collections.Counter[tuple[str, Line]] = dataclasses.field(default_factory=collections.Counter)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.compilations), *self._totals()])

    def _totals(self) -> Iterator[str]:
        for line, count in self.host_reads.most_common():
            yield f"{count} x host read at {line}"
        for (op, line), count in self.fallbacks.most_common():
            yield f"{count} x {op} on the CPU at {line}"
        compiled = [one.seconds for one in self.compilations if one.source == "compiler"]
        yield (
            f"in all: compiled {len(compiled)} in {sum(compiled):.2f} s, "
            f"loaded {len(self.compilations) - len(compiled)}, launched {self.launches}"
        )

    def _add(self, event: events.Event) -> str | None:
        """Returns what is news about the event."""
        match event:
            case events.NewProgram(line, program, source, seconds, is_padded, reason):
                number, difference = history.explain(program)
                self.compilations.append(Compilation(number, source, seconds, line, is_padded, difference, reason))
                return str(self.compilations[-1])
            case events.HostRead(line):
                self.host_reads[line] += 1
                return f"host read at {line}" if self.host_reads[line] == 1 else None
            case events.Fallback(line, op):
                self.fallbacks[op, line] += 1
                return f"{op} runs on the CPU at {line}" if self.fallbacks[op, line] == 1 else None
            case events.Launch():
                self.launches += 1
        return None


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Reports the compiles, host reads and fallbacks of all threads. It does not run work that is left pending."""
    report = Report()
    with events.observe(report._add):
        yield report


def explain_on_stderr() -> None:
    """For the rest of the process. A line's later reads and fallbacks are only counted, for the totals at exit."""
    report = Report()

    def say(news: str | None) -> None:
        if news and sys.stderr is not None:
            print(f"torch-systolic: {news}", file=sys.stderr)

    def say_totals() -> None:
        if not _C.is_in_bad_fork():
            for total in report._totals():
                say(total)

    origins.request_lines()
    events.add_observer(lambda event: say(report._add(event)))
    atexit.register(say_totals)
