"""A dry run destroys nothing, and what it left out never passes for real."""

import io
import json
import os
import shutil
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from tests.support import run_python
from torch_systolic.plan._dry import dry_run

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


@pytest.fixture(autouse=True)
def _started():
    torch.tpu.init()
    torch.tpu.synchronize()


def large(device="cpu"):
    return {"weight": torch.ones(600, 600, device=device) * 2}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def old_file(path, text="text"):
    path.write_text(text)
    os.utime(path, (0, 0))


SAVERS = {
    "torch": torch.save,
    "torch, by a str that is not ASCII": lambda state, path: torch.save(state, f"{path}é"),
    "safetensors": safetensors.torch.save_file,
    "distributed": lambda state, path: dcp.save(state, checkpoint_id=path),
    "distributed, by a writer": lambda state, path: dcp.save(state, storage_writer=dcp.FileSystemWriter(path)),
    "distributed, in a thread": lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_save_over_a_real_checkpoint_is_dropped_and_a_new_one_is_written(tmp_path, save):
    save(large(), tmp_path / "real")
    before = contents(tmp_path)
    with dry_run():
        with pytest.warns(UserWarning, match="saves nothing over .*real"):
            save(large("tpu"), tmp_path / "real")
        assert contents(tmp_path) == before
        save(large("tpu"), tmp_path / "new")
        first = contents(tmp_path)
        save({"other": torch.ones(2, device="tpu")}, tmp_path / "new")
        assert before.items() < first.items() and contents(tmp_path) != first
    save({"other": torch.ones(2)}, tmp_path / "real")
    assert not before.items() <= contents(tmp_path).items()


def test_a_save_in_the_background_is_dropped_even_if_it_starts_after_the_run(tmp_path, monkeypatch):
    dcp.save(large(), checkpoint_id=tmp_path)
    before, has_ended, save = contents(tmp_path), threading.Event(), dcp.state_dict_saver.save
    monkeypatch.setattr(dcp.state_dict_saver, "save", lambda *args, **more: has_ended.wait() and save(*args, **more))
    with dry_run(), pytest.warns(UserWarning, match="saves nothing"):
        saving = dcp.async_save({"small": torch.ones(2)}, checkpoint_id=tmp_path)
    has_ended.set()
    saving.result()
    assert contents(tmp_path) == before


def test_a_checkpoint_in_an_object_store_is_kept():
    dcp.save(large(), checkpoint_id="memory://dry-run")
    with dry_run(), pytest.warns(UserWarning, match="saves nothing"):
        dcp.save(large("tpu"), checkpoint_id="memory://dry-run")
    loaded = {"weight": torch.zeros(600, 600)}
    dcp.load(loaded, checkpoint_id="memory://dry-run")
    assert loaded["weight"].equal(large()["weight"])


def save_through_a_file(path):
    with open(path, "wb") as file:
        torch.save(large("tpu"), file)


def save_and_rename(path):
    torch.save(large("tpu"), f"{path}.part")
    os.replace(f"{path}.part", path)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize(
    "destroy",
    [
        save_through_a_file,
        save_and_rename,
        lambda path: torch.save(large("tpu"), path, _use_new_zipfile_serialization=False),
        lambda path: path.rename(f"{path}.old"),
        lambda path: os.truncate(path, 0),
        lambda path: shutil.rmtree(path.parent),
    ],
)
def test_other_ways_to_destroy_a_checkpoint_are_refused(tmp_path, save, destroy):
    path = tmp_path / "folder/latest"
    path.parent.mkdir()
    save(large(), path)
    before = path.read_bytes()
    with dry_run(), pytest.raises(PermissionError, match=r"a dry run does not \w+ .*latest.*another folder"):
        destroy(path)
    assert path.read_bytes() == before


def test_a_script_keeps_its_logs_and_manages_its_own_files(tmp_path):
    old_file(tmp_path / "log")
    old_file(tmp_path / "config.json")
    with dry_run():
        (tmp_path / "log").write_text("new")
        for _ in range(2):
            save_and_rename(tmp_path / "latest")
            save_through_a_file(tmp_path / "latest")
        os.remove(tmp_path / "latest")
        shutil.rmtree(tmp_path, ignore_errors=True)
    assert list(contents(tmp_path)) == [tmp_path / "config.json"]


def test_the_command_plans_what_ran_before_a_refusal(tmp_path, strict_libtpu):
    torch.save(large(), tmp_path / "real")
    (tmp_path / "script.py").write_text(
        f"import torch\n(torch.ones(9, device='tpu') * 2).sum().item()\nopen({str(tmp_path / 'real')!r}, 'wb')"
    )
    words = ["plan", "--tpu", "v6e-1", "--dry", "--json", str(tmp_path / "plan.json"), str(tmp_path / "script.py")]
    run_python(f"from torch_systolic import cli; exit(cli.main({words}))", **strict_libtpu)
    report = json.loads((tmp_path / "plan.json").read_text())
    assert len(report["programs"]) == 1 and "does not overwrite" in report["notes"][-1]
    assert torch.load(tmp_path / "real")["weight"].equal(large()["weight"])


def test_cpu_weights_that_were_left_out_raise_afterwards():
    with dry_run():
        made = torch.nn.Linear(1024, 1024)
        narrowed = torch.nn.Linear(1024, 1024).bfloat16()
        moved_back = torch.nn.Linear(1024, 1024).to("tpu").cpu()
        state = made.state_dict()
    for model in (made, narrowed, moved_back):
        for use in (torch.sum, torch.clone, lambda weight: weight.to("tpu"), lambda weight: weight[0, 0].item()):
            with pytest.raises(RuntimeError, match=r"made or changed in a dry run.*load it again"):
                use(model.weight)
        assert 0 < model.bias.abs().max() <= 1 / 32
    for use in (lambda: made.to("tpu"), lambda: made(torch.ones(1024)), lambda: torch.save(state, io.BytesIO())):
        with pytest.raises(RuntimeError, match="made or changed in a dry run"):
            use()
    assert repr(made.weight) == "<torch.float32 [1024, 1024], left out by a dry run>"
    real = torch.nn.Linear(1024, 1024)
    made.load_state_dict(real.state_dict(), assign=True)
    assert made.weight.equal(real.weight)


def test_a_real_weight_that_a_dry_run_only_reads_stays_real():
    real = torch.nn.Linear(1024, 1024)
    expected = real.weight.detach().clone()
    with dry_run():
        tied = torch.nn.Linear(1024, 1024)
        tied.weight = real.weight
        tied.weight.to("tpu").sum().item()
    assert real.weight.equal(expected)
