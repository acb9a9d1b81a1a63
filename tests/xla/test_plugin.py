"""The gate's plugin itself, and its jaxlib's pin. Only the tests that are marked `xla` need it installed."""

import email
import os
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from tests.support import run_python

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build/xla"


def run_on_gate(code, **environment):
    return run_python(code, TORCH_TPU_PLATFORM=str(FOLDER / "plugin.so"), TORCH_TPU_CPU_DEVICES="4", **environment)


def metadata_of(name):
    [path] = FOLDER.glob(f"venv/lib/python*/site-packages/{name}-*.dist-info/METADATA")
    return email.message_from_string(path.read_text())


@pytest.mark.xla
def test_the_gates_jaxlib_belongs_to_the_release_of_jax_that_pins_our_libtpu():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["tpu"]
    pins = dict(re.findall(r"^(\w+)==(\S+)$", (ROOT / "tests/xla/requirements.txt").read_text(), re.MULTILINE))
    jax = metadata_of("jax")
    assert pins == {"jax": jax["Version"], "jaxlib": metadata_of("jaxlib")["Version"]}
    assert pins["jax"] == pins["jaxlib"]
    theirs = [one.partition(";")[0] for one in jax.get_all("Requires-Dist") if one.startswith("libtpu")]
    assert theirs == ours, "move the extra `tpu` and tests/xla/requirements.txt together"
    assert not list(FOLDER.glob("venv/lib/python*/site-packages/libtpu*"))


def test_a_missing_python_is_named_with_the_remedy(tmp_path):
    environment = {**os.environ, "XLA_PYTHON": str(tmp_path / "python3.12")}
    command = [sys.executable, ROOT / "tests/xla/install.py", tmp_path]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 1
    assert re.search(r"needs a Python 3.12 or later.*Nothing was checked.*name it in XLA_PYTHON", child.stderr)


@pytest.mark.xla
def test_it_moves_every_dtype_donates_serializes_and_passes_options_and_replies_on(tmp_path):
    code = """
        import pytest, torch
        from tests.support import counted
        from torch_systolic import _C
        from torch_systolic._host import hlo

        for dtype in (
            torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint32, torch.float8_e4m3fn, torch.bfloat16,
            torch.float16, torch.float64, torch.complex128,
        ):
            for shape in ((), (0, 3), (2, 3, 4)):
                host = (torch.rand(shape) * 9).to(dtype)
                assert torch.equal(host.to("tpu:1").to("tpu:3").cpu().to(torch.complex128), host.to(torch.complex128))

        # A launch consumes the weight, unless a pending copy still needs it.
        weight = torch.zeros(1 << 16).to("tpu:2")
        for step in range(1, 4):
            before = weight.clone() if step == 2 else None
            assert weight.add_(1)[0].item() == step and (before is None or before[0].item() == 1)

        with pytest.raises(ValueError, match="xla_no_such_option"):
            with torch.tpu.compiler.custom_compiler_options({"xla_no_such_option": True}):
                pass

        spmd = torch.tpu.spmd
        mesh = spmd.Mesh([3, 1, 0, 2], (2, 2), ("x", "y"))
        for loads in (0, 1):
            _C.forget_executables()
            with counted() as counts:
                _C.note_mesh_launches(True)
                host = torch.randn(4, 6)
                result = spmd.mark_sharding(host.to("tpu"), mesh, ("y", "x")) * 2
                assert torch.equal(result.cpu(), host * 2) and spmd.sharding_of(result)[1] == ("y", "x")
            assert (counts["compilations"], counts["disk_hits"]) == (1 - loads, loads)
            [(program, _)] = _C.note_mesh_launches(False)
            # The named form of a sharding, which the CPU plugin never gives.
            sharding = hlo.module_in(program).message(12)
            assert all(one.has(14) for one in sharding.messages(5) or [sharding])
    """
    run_on_gate(code, TORCH_TPU_CACHE_DIR=str(tmp_path), TORCH_TPU_CACHE_PRELOAD="0", GATE_NAMED_SHARDINGS="1")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.xla
def test_the_worker_opens_no_socket_and_ends_with_its_parent_although_a_fork_lives_on():
    code = """
        import os, pathlib, signal, time, torch
        assert torch.ones(3, device="tpu").sum().item() == 3
        mark = f"worker.py\\0{os.getpid()}\\0"
        def is_worker(process):
            try:
                return (process / "cmdline").read_text().endswith(mark)
            except OSError:
                return False
        [worker] = filter(is_worker, pathlib.Path("/proc").glob("[0-9]*"))
        assert [file.name for file in worker.glob("fd/*") if str(file.readlink()).startswith("socket:")] == ["0"]
        if (fork := os.fork()) == 0:
            os.close(1), os.close(2)
            time.sleep(120)
            os._exit(0)
        print(worker.name, fork, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    child = run_on_gate(code, check=False)
    assert child.returncode == -9, child.stderr
    worker, fork = map(int, child.stdout.split())
    try:
        deadline = time.monotonic() + 60
        while is_running(worker) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not is_running(worker) and is_running(fork)
    finally:
        os.kill(fork, 9)
