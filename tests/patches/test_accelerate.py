"""Accelerate beside torch_xla. Its ranks are tested in tests/distributed."""

import sys
import warnings

import accelerate.state
import pytest

from tests.support import run_python
from torch_systolic import _patches


def test_an_installed_torch_xla_is_pointed_out_once(tmp_path):
    for module in ["runtime", "core/xla_model", "distributed/xla_multiprocessing", "distributed/parallel_loader"]:
        path = tmp_path / f"torch_xla/{module}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("MpDeviceLoader = object\ndef device_type(): return 'TPU'")
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import torch, accelerate"
    assert run_python(code, TORCH_TPU_PLATFORM="cpu").stderr.count("set USE_TORCH_XLA=0") == 1


@pytest.mark.parametrize(("has_xla", "platform"), [(False, "cpu"), (True, "")])
def test_nothing_is_said_unless_both_devices_are_on_offer(monkeypatch, has_xla, platform):
    monkeypatch.setattr(accelerate.state, "is_torch_xla_available", lambda: has_xla)
    monkeypatch.setenv("TORCH_TPU_PLATFORM", platform)
    with warnings.catch_warnings(record=True, action="always") as warned:
        _patches.apply("accelerate", sys.modules["accelerate.state"])
    assert warned == []
