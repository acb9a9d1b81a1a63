"""How far a long run has come, kept in a file."""

import dataclasses
import json


@dataclasses.dataclass
class Progress:
    first_seed: int
    count: int
    on_mesh: bool = False
    done: int = 0
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    # The first line of each finding.
    faults: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def unfinished(cls, path):
        """The run that the file holds, if it has programs left."""
        progress = cls(**json.loads(path.read_text())) if path.exists() else None
        return progress if progress and progress.done < progress.count else None

    def next_seeds(self, most):
        start = self.first_seed + self.done
        return range(start, start + min(most, self.count - self.done))

    def save(self, path):
        # The old file stays whole if the run is killed here.
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=2))
        draft.replace(path)
