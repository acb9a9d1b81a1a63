import pytest


@pytest.fixture
def make_host(tmp_path):
    """Makes up a host's /sys and /dev, with `files` of its chips open to this process."""

    def make(device, chips, files=None, driver="vfio", huge_pages="[always] madvise never"):
        root = tmp_path / "host"
        # Google's network card has the vendor's id too.
        entries = [("0x1ae0", "0x0042"), ("0x8086", device), *[("0x1ae0", device)] * chips]
        for number, (vendor, kind) in enumerate(entries):
            entry = root / f"sys/bus/pci/devices/0000:00:{number:02x}.0"
            entry.mkdir(parents=True)
            (entry / "vendor").write_text(vendor + "\n")
            (entry / "device").write_text(kind + "\n")
            (entry / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{number}")
        (root / "dev/vfio").mkdir(parents=True)
        for chip in range(chips if files is None else files):
            (root / (f"dev/vfio/{chip + 2}" if driver == "vfio" else f"dev/accel{chip}")).touch()
        (root / "sys/kernel/mm/transparent_hugepage").mkdir(parents=True)
        (root / "sys/kernel/mm/transparent_hugepage/enabled").write_text(huge_pages)
        return root

    return make
