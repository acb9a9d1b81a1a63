import pytest

from tests.fuzz.settings import fuzzing


@pytest.fixture(autouse=True)
def _fuzzing():
    with fuzzing():
        yield
