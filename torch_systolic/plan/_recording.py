"""What a plan notes while the script runs."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from torch_systolic import _C
from torch_systolic._runtime import events
from torch_systolic.plan._findings import Tensors


@dataclass
class Recorded:
    """A program, with the device's memory in its worst run."""

    program: _C.Program
    place: str
    runs: int = 0
    resident_bytes: int = -1
    argument_bytes: int = 0
    # Of the results that no argument makes room for.
    result_bytes: int = 0
    tensors: list[Tensors] = field(default_factory=list)


def tensors_on(device: int) -> list[Tensors]:
    return [
        Tensors(kind, count, size, op.decode(errors="replace"), f"{file.decode(errors='replace')}:{line}" * bool(file))
        for kind, count, size, op, file, line in _C.live_tensors(device)
    ]


class Recording:
    def __init__(self) -> None:
        self.programs: dict[int, Recorded] = {}
        # By place.
        self.reads: Counter[str] = Counter()
        self.bytes_read: Counter[str] = Counter()
        # By op and place.
        self.fallbacks: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def note(self, event: events.Event) -> None:
        place = str(event.line) if event.line.file else ""
        with self._lock:
            if isinstance(event, events.Launch):
                self._note_launch(event, place)
            elif isinstance(event, events.HostRead):
                self.reads[place] += 1
                self.bytes_read[place] += event.bytes
            elif isinstance(event, events.Fallback):
                self.fallbacks[event.op, place] += 1

    def _note_launch(self, launch: events.Launch, place: str) -> None:
        recorded = self.programs.setdefault(launch.program.key, Recorded(launch.program, place))
        recorded.runs += 1
        if launch.resident_bytes > recorded.resident_bytes:
            recorded.resident_bytes = launch.resident_bytes
            recorded.argument_bytes, recorded.result_bytes = launch.argument_bytes, launch.result_bytes
            recorded.tensors = tensors_on(launch.device)
