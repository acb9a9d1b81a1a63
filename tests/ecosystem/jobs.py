"""A tiny real job of each library, and how it is compared with the CPU.

A job takes "tpu" or "cpu" and a scratch folder, and returns the model that it ran and its results by name. Where a
library chooses a device by itself, the job names only the CPU.
"""

import importlib.metadata
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.ecosystem import hugging_face, others
from tests.support import counted

# The most that a result may differ from the CPU's, as a share of its largest element.
BOUNDS = {"float32": 1e-4, "bfloat16": 5e-2}


class Job(NamedTuple):
    library: str
    dtype: str
    run: Callable


JOBS = {
    job.run.__name__: job
    for job in [
        Job("transformers", "float32", hugging_face.pipeline),
        Job("transformers", "bfloat16", hugging_face.trainer),
        Job("trl", "bfloat16", hugging_face.sft),
        Job("trl", "bfloat16", hugging_face.dpo),
        Job("trl", "bfloat16", hugging_face.grpo),
        Job("sentence-transformers", "float32", hugging_face.embedding),
        Job("accelerate", "float32", hugging_face.accelerator),
        Job("diffusers", "float32", hugging_face.diffusion),
        Job("lightning", "bfloat16", others.lightning_trainer),
        Job("lightning", "float32", others.fabric),
        Job("torchao", "float32", others.quantisation),
    ]
}


def results_on(device, job):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        model, results = job.run(device, folder)
    assert {weight.device.type for weight in model.parameters()} == {device}
    return {name: torch.as_tensor(values).detach().cpu().double() for name, values in results.items()}


def check(name):
    """Raises unless the job runs on the device alone and follows the CPU. Returns its row of docs/ecosystem.md."""
    job = JOBS[name]
    with counted() as counts:
        actual = results_on("tpu", job)
    expected = results_on("cpu", job)
    assert counts["executions"] > 0 and not counts["fallbacks"], counts
    for key in expected:
        assert actual[key].shape == expected[key].shape, (key, actual[key], expected[key])
    differences = [((actual[key] - expected[key]).abs().max() / expected[key].abs().max()).item() for key in expected]
    assert all(difference <= BOUNDS[job.dtype] for difference in differences), (differences, actual, expected)
    return {
        "Library": f"{job.library} {importlib.metadata.version(job.library)}",
        "Job": job.run.__doc__.partition("\n")[0].removesuffix("."),
        "Dtype": job.dtype,
        "Difference": f"{max(differences):.0e}" if any(differences) else "0",
        "Launches": counts["executions"],
        "Programs": counts["programs"],
    }
