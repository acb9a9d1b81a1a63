"""Choosing the plugin on made-up hosts. No plugin is loaded."""

import math
import os
from types import SimpleNamespace

import pytest
import torch

from torch_systolic._host import availability, detection, environment, launch, libtpu, plugins

V6E = "0x006f"


@pytest.fixture
def variables(monkeypatch, tmp_path):
    """What the package sees as the environment. The real one keeps TPU_SKIP_MDS_QUERY."""
    (tmp_path / "libtpu.so").touch()
    variables = {"TPU_LIBRARY_PATH": str(tmp_path / "libtpu.so")}
    for module in (environment, launch, libtpu):
        monkeypatch.setattr(module, "os", SimpleNamespace(environ=variables, path=os.path))
    return variables


@pytest.fixture
def host(monkeypatch, make_host, variables):
    def on_host(*args, **kwargs):
        monkeypatch.setattr(detection, "ROOT", make_host(*args, **kwargs))
        return detection.ROOT

    return on_host


@pytest.mark.parametrize(
    ("device", "driver", "name", "devices"),
    [
        ("0x0027", "accel", "v2/v3", 8),
        ("0x005e", "accel", "v4", 4),
        ("0x0062", "vfio", "v5p", 4),
        ("0x0063", "vfio", "v5e", 4),
        (V6E, "vfio", "v6e", 4),
        ("0x0076", "vfio", "tpu7x", 8),
        ("0x0083", "vfio", "8i", 8),
        ("0x007c", "vfio", "8t", 4),
    ],
)
def test_each_generation_is_found_and_runs_on_libtpu(host, variables, device, driver, name, devices):
    # Each half of a 7x or 8i chip has its own entry.
    host(device, 4 if name == "v2/v3" else devices, driver=driver)
    assert str(detection.find()) == f"4 x TPU {name}"
    assert detection.find().generation.name == name
    assert availability.is_available()
    assert availability.expected_device_count() == devices
    plugin = plugins.choose_plugin()
    assert (plugin.path, plugin.notice) == (variables["TPU_LIBRARY_PATH"], None)
    assert "TPU_SKIP_MDS_QUERY" not in variables
    assert ("TPU_MEGACORE" in variables) == (name == "v4")


def test_a_host_without_chips_gets_the_cpu_plugin(host):
    host(V6E, 0)
    assert not availability.is_available()
    assert "no TPU was found" in plugins.choose_plugin().notice


def test_a_broken_or_absent_sysfs_hides_no_other_chip(host, monkeypatch, tmp_path):
    entries = sorted((host(V6E, 4) / "sys/bus/pci/devices").iterdir())
    (entries[2] / "device").write_bytes(b"\xff")
    (entries[3] / "vendor").unlink()
    (entries[4] / "iommu_group").unlink()
    assert detection.find()[1:] == (2, 1)
    monkeypatch.setattr(detection, "ROOT", tmp_path / "nothing")
    assert detection.find() is None


def test_a_container_counts_only_the_chips_that_it_was_given(host):
    host(V6E, 8, files=2)
    assert availability.expected_device_count() == 2


def test_chips_that_cannot_be_opened_are_an_error_when_the_device_is_named(host):
    host(V6E, 4, files=0)
    assert not availability.is_available()
    with pytest.raises(RuntimeError, match=r"4 x TPU v6e.*/dev/vfio.*TORCH_TPU_PLATFORM=cpu"):
        plugins.choose_plugin()


def test_a_chip_without_libtpu_is_an_error_with_the_remedy(host, variables, monkeypatch):
    host(V6E, 1)
    del variables["TPU_LIBRARY_PATH"]
    monkeypatch.setattr(libtpu, "file_in_package", lambda package, name: None)
    with pytest.raises(RuntimeError, match=r"libtpu is not installed.*torch-systolic\[tpu\]"):
        plugins.choose_plugin()


def test_the_cpu_plugin_can_be_chosen_beside_a_chip(host, variables):
    host(V6E, 4)
    variables["TORCH_TPU_PLATFORM"] = "cpu"
    assert plugins.choose_plugin().path.endswith("xla_cpu_pjrt.so")
    assert availability.expected_device_count() == 1


def test_libtpu_without_a_chip_is_kept_from_the_metadata_server(host, variables):
    host(V6E, 0)
    variables.update(TORCH_TPU_PLATFORM="tpu", TPU_SKIP_MDS_QUERY="0")
    plugins.choose_plugin()
    assert variables["TPU_SKIP_MDS_QUERY"] == "1"


def test_one_visible_chip_of_several_is_a_slice_of_its_own(host, variables):
    host(V6E, 4)
    variables["TPU_VISIBLE_CHIPS"] = "2"
    plugins.choose_plugin()
    assert availability.expected_device_count() == 1
    assert variables["TPU_PROCESS_BOUNDS"] == variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"


def test_the_launchers_variables_are_kept(host, variables):
    host(V6E, 4)
    variables.update(TPU_VISIBLE_CHIPS="2", TPU_PROCESS_BOUNDS="2,2,1", LIBTPU_INIT_ARGS="--theirs")
    for _ in range(2):
        plugins.choose_plugin()
    assert variables["TPU_PROCESS_BOUNDS"] == "2,2,1"
    assert variables["LIBTPU_INIT_ARGS"] == "--theirs --xla_tpu_use_enhanced_launch_barrier=false"


@pytest.mark.parametrize(
    ("device", "entries", "version", "per_chip", "flops", "shape"),
    [(V6E, 8, "V6E", 1, 918e12, (2, 4, 1)), ("0x0076", 8, "V7", 2, 2307e12, (2, 2, 1, 2))],
)
def test_properties_follow_the_generation(host, device, entries, version, per_chip, flops, shape):
    host(device, entries)
    properties = torch.tpu.DeviceProperties("a name", "tpu", 1000, 0, 0, {})
    assert (properties.version, properties.devices_per_chip) == (torch.tpu.TpuVersion[version], per_chip)
    assert (properties.hbm_bytes_per_device, properties.hbm_bytes_per_chip) == (1000, 1000 * per_chip)
    assert (properties.bf16_flops_per_device * per_chip, properties.bf16_flops_per_chip) == (flops, flops)
    assert (properties.topology(), math.prod(properties.topology(4))) == (shape, 4)
    with pytest.raises(ValueError, match=r"3 devices .* form no slice; ask for one of \[1, .*4, 8\]"):
        properties.topology(3)


def test_missing_huge_pages_are_pointed_out(host):
    host(V6E, 1, huge_pages="always [madvise] never")
    assert "huge pages" in plugins.choose_plugin().notice
