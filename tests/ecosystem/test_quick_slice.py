"""The quickest jobs. `make ecosystem` runs all."""

import pytest

from tests.ecosystem.jobs import check


@pytest.mark.parametrize("name", ["pipeline", "embedding", "lightning_trainer", "fabric"])
def test_the_library_finds_the_device_and_follows_the_cpu(name, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    assert check(name)["Launches"] > 0
