"""Linux limits a process's memory mappings, and the CPU plugin aborts when it cannot have one for a kernel."""

import pathlib

import pytest

from tests.support import run_python

LIMIT = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())


@pytest.mark.skipif(LIMIT > 2**21, reason="this machine allows more mappings than a test can make")
@pytest.mark.long
def test_programs_go_on_compiling_when_mappings_run_short():
    run_python(
        f"""
        import mmap, pathlib, torch

        torch.ones(2).to("tpu").sum().item()
        in_use = pathlib.Path("/proc/self/maps").read_text().count("\\n")
        others = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range({LIMIT} - in_use - 600)]
        with torch.tpu.size_buckets(False):
            for kernels in range(30, 40):
                parts = [torch.ones(size + 1).to("tpu") + 1 for size in range(kernels)]
                torch.tpu.synchronize()
                assert parts[-1].cpu().eq(2).all()
        """
    )
