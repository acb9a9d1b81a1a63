"""The tests that need the TPU compiler: their marker, the line that counts those left out, and a stand-in."""

import os
import pathlib
import subprocess

import pytest

from torch_systolic._host import libtpu

ROOT = pathlib.Path(__file__).parents[2]
CPU_PLUGIN = pathlib.Path(libtpu.file_in_package("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so"))


class LeftOut:
    """Counts the marked tests that were deselected. Under xdist each worker collects all, and the controller none."""

    def __init__(self, config):
        self.config, self.count = config, 0

    def pytest_deselected(self, items):
        self.count += sum(item.get_closest_marker("libtpu") is not None for item in items)
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["libtpu_left_out"] = self.count

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.count = max(self.count, getattr(node, "workeroutput", {}).get("libtpu_left_out", 0))

    def pytest_unconfigure(self):
        """Runs after pytest's own last line."""
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if self.count and terminal:
            tests = "1 test that needs" if self.count == 1 else f"{self.count} tests that need"
            terminal.write_line(f"{tests} the TPU compiler did not run; `make gate` runs them", yellow=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "libtpu: needs the real TPU compiler; `make gate` runs them")
    config.pluginmanager.register(LeftOut(config))


def pytest_runtest_setup(item):
    """A marked test that was asked for fails without libtpu. Skipped, it would let the gate pass unchecked."""
    if item.get_closest_marker("libtpu"):
        try:
            libtpu.library_path()
        except libtpu.MissingLibtpuError as error:
            raise pytest.fail.Exception(f"this test needs the TPU compiler, and {error}", pytrace=False) from None


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    def build(*sources):
        library = tmp_path_factory.mktemp("library") / "library.so"
        includes = f"-I{ROOT / 'csrc'}", f"-isystem{CPU_PLUGIN.parent / 'include'}"
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", *includes, *sources, "-o", library]
        subprocess.run([*command, "-ldl"], check=True)
        return str(library)

    return build


@pytest.fixture(scope="session")
def strict_libtpu(build_library):
    """The variables that put the strict plugin in libtpu's place."""
    plugin = build_library(*ROOT.glob("tests/tpu/strict_*.cc"))
    return {"TPU_LIBRARY_PATH": plugin, "STRICT_INNER": str(CPU_PLUGIN)}


@pytest.fixture(params=["strict", pytest.param("libtpu", marks=pytest.mark.libtpu)])
def either_compiler(request, monkeypatch):
    """Runs a test of our own code twice. With the strict plugin as its compiler, it shows nothing about TPUs."""
    if request.param == "strict":
        for name, value in request.getfixturevalue("strict_libtpu").items():
            monkeypatch.setenv(name, value)
    return request.param
