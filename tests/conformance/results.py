"""What a run found, kept as one line of JSON for each task so that it can be resumed or partly redone."""

import dataclasses
import json
from typing import NamedTuple

CHECKS = ["values", "edges", "inplace", "out", "noncontiguous", "channels_last", "grad", "errors"]
DTYPES = [
    "float32",
    "int64",
    "bfloat16",
    "float16",
    "float64",
    "complex64",
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
]
# Error inputs choose their own dtypes.
ANY_DTYPE = "any"
PROBLEMS_KEPT = 5
# Most samples have sizes such as 3, 5 and 10, which the usual meshes would leave whole.
MESH_SHAPES = [(2, 2), (2, 3), (2, 5)]
MESH_DEVICES = 10


class Task(NamedTuple):
    entry: str
    dtype: str
    check: str


@dataclasses.dataclass
class Result:
    entry: str
    dtype: str
    check: str
    # Whether every sample was tried.
    complete: bool = True
    samples: int = 0
    failures: int = 0
    refused_by_cpu: int = 0
    problems: list[str] = dataclasses.field(default_factory=list)
    fallbacks: list[str] = dataclasses.field(default_factory=list)
    # The first sample whose result has other strides than on the CPU. That is reported, but is no failure.
    stride_difference: str | None = None
    seconds: float = 0
    # On a mesh, the samples of which some input was split.
    split_samples: int = 0

    @property
    def task(self):
        return Task(self.entry, self.dtype, self.check)

    @property
    def outcome(self):
        if self.failures:
            return "failure"
        return "fallback" if self.fallbacks else "native"

    def add(self, case, problem, stride_difference=None):
        self.samples += 1
        self.stride_difference = self.stride_difference or stride_difference
        if problem:
            self.failures += 1
            if len(self.problems) < PROBLEMS_KEPT:
                self.problems.append(f"{str(case)[:200]}: {problem}")


class Store:
    def __init__(self, path):
        self.path = path
        # A run that was killed may have left its last line unfinished.
        lines = path.read_text().splitlines() if path.exists() else []
        results = [Result(**json.loads(line)) for line in lines if line.endswith("}")]
        self.results = {result.task: result for result in results}

    def add(self, result):
        self.results[result.task] = result
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write("\n" + json.dumps(dataclasses.asdict(result)))
