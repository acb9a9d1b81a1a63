import atexit
import os
import shutil
import tempfile

import pytest
import torch

# libtpu would otherwise ask the cloud metadata server.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# TRL would otherwise report each trainer that is made.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Tests stay out of the user's caches. Set TORCH_TPU_CACHE_DIR to keep programs from one run to the next.
os.environ.pop("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", None)
if not os.environ.get("TORCH_TPU_CACHE_DIR"):
    os.environ["TORCH_TPU_CACHE_DIR"] = tempfile.mkdtemp(prefix="systolic-tests-")
    atexit.register(shutil.rmtree, os.environ["TORCH_TPU_CACHE_DIR"], ignore_errors=True)

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.plugins.compiler", "tests.plugins.reader"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
