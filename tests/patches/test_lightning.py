"""Lightning's options on the device. tests/ecosystem has whole jobs, and test_choosing.py the default device."""

import importlib.util
import pickle
import sys
from unittest import mock

import pytest
import torch

from tests.distributed import launch
from torch_systolic import _patches
from torch_systolic._host import availability


def fabric(**options):
    from lightning import Fabric

    return Fabric(**{"accelerator": "tpu", "devices": 1} | options)


def test_the_batch_size_finder_backs_off_when_the_device_is_out_of_memory(tmp_path):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.tuner import Tuner

    class Greedy(LightningModule):
        def __init__(self):
            super().__init__()
            self.batch_size, self.layer = 2, torch.nn.Linear(8, 1)

        def training_step(self, batch):
            numbers = torch.tpu.mem_get_info()[1] // 5 if len(batch) > 4 else 1
            return (self.layer(batch).sum() * torch.arange(numbers, device="tpu", dtype=torch.float32)).sort()[0][-1]

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(64, 8), self.batch_size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = Trainer(accelerator="tpu", devices=1, default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
    assert 2 <= Tuner(trainer).scale_batch_size(Greedy(), steps_per_trial=1) <= 4


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("32-true", torch.float32),
        ("bf16-mixed", torch.bfloat16),
        ("bf16-true", torch.bfloat16),
        ("16-mixed", torch.half),
    ],
)
@pytest.mark.filterwarnings("error:.*CUDA")
def test_precision(precision, dtype):
    helper, seen = fabric(precision=precision), []
    layer = torch.nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, inputs, output: seen.append((output.device.type, output.dtype)))
    helper.setup(layer)(helper.to_device(torch.ones(2)))
    assert seen == [("tpu", dtype)]


def test_a_precision_plugin_of_the_users_stays():
    from lightning.fabric.plugins import MixedPrecision

    plugin = MixedPrecision("bf16-mixed", "tpu")
    assert fabric(plugins=plugin).strategy.precision is plugin


@pytest.mark.parametrize("devices", [2, "2", [0, 1], "0, 1"])
def test_several_devices_are_ranks_of_ddp(devices):
    strategy = fabric(devices=devices).strategy
    assert (type(strategy).__name__, strategy._get_process_group_backend()) == ("DDPStrategy", "tpu_dist")
    assert pickle.loads(pickle.dumps(strategy)).parallel_devices == [torch.device("tpu:0")] * 2


@pytest.mark.parametrize(
    ("devices", "message"),
    [(-2, "a count from 1 up"), ("all", "a count from 1 up"), ([1, 2], "TPU_VISIBLE_CHIPS"), ([99], "host has")],
)
def test_bad_devices_are_named(devices, message):
    with pytest.raises(ValueError, match=f"devices is .*{message}"):
        fabric(devices=devices)


def test_no_more_ranks_than_chips(monkeypatch):
    monkeypatch.setattr(availability, "runs_on_chips", lambda: True)
    monkeypatch.setattr(torch.tpu, "device_count", lambda: 4)
    assert fabric(devices="auto").world_size == fabric(devices=-1).world_size == 4
    with pytest.raises(ValueError, match="devices is 8, but this host has 4"):
        fabric(devices=8)


def test_the_device_stats_monitor_gets_the_memory():
    held = torch.ones(256).to("tpu")
    assert max(fabric().accelerator.get_device_stats(held.device).values()) >= held.nbytes


def test_pytorch_xla_keeps_the_name(monkeypatch):
    from lightning.fabric import accelerators, connector

    spec = importlib.util.spec_from_loader("torch_xla", None)
    monkeypatch.setitem(sys.modules, "torch_xla", importlib.util.module_from_spec(spec))
    with mock.patch.dict(accelerators.ACCELERATOR_REGISTRY, tpu="PyTorch/XLA's"):
        _patches.apply("lightning", connector)
        assert accelerators.ACCELERATOR_REGISTRY["tpu"] == "PyTorch/XLA's"


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("launcher", "kind", "strategy"),
    [([], "trainer", "auto"), ([], "fabric", "ddp_spawn"), (launch.torchrun(2), "trainer", "ddp")],
    ids=["its own launcher", "spawned", "torchrun"],
)
def test_two_ranks_learn_what_one_cpu_does(launcher, kind, strategy, tmp_path):
    from tests.patches.lightning_ranks import WAYS

    launch.Python(*launcher, "-m", "tests.patches.lightning_ranks", kind, strategy, tmp_path / "ranks").output()
    WAYS[kind](tmp_path / "cpu", accelerator="cpu", devices=1)
    actual, expected = (torch.load(tmp_path / name, map_location="cpu")["state_dict"] for name in ("ranks", "cpu"))
    torch.testing.assert_close(actual, expected)
