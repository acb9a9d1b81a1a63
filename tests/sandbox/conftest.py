import tempfile
from pathlib import Path

import pytest

from tests.sandbox.support import Home


@pytest.fixture
def home():
    """Not under tmp_path, which another user cannot enter."""
    with tempfile.TemporaryDirectory() as folder:
        yield Home(Path(folder).resolve())
