"""Dry plans of scripts that save and upload. tests/sandbox tries the confinement itself, without PyTorch."""

import hashlib
import json
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch

from tests.sandbox import systems
from tests.sandbox.support import Home, require, server
from torch_systolic.plan import plan

STEP = """
import os, torch
model = torch.nn.Linear(1024, 1024).to("tpu")
optimizer = torch.optim.SGD(model.parameters())
def step():
    y = model(torch.ones(512, 1024, device="tpu"))
    y.gather(1, y.argmax(1, keepdim=True)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return y.detach().cpu()
"""
slow = pytest.mark.long


@pytest.fixture
def home():
    """Under tmp_path, the path of a DataLoader's socket would be too long."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "home").resolve()).mkdir()
        yield Home(path)


def systolic_plan(home, system, options="--tpu v6e-1 --dry --quick", **variables):
    require(system)
    report = home.path.parent / "report.json"
    report.unlink(missing_ok=True)
    child = subprocess.run(
        [sys.executable, "-m", "torch_systolic", "plan", *options.split(), "--json", report, "train.py"],
        cwd=home.work,
        env=home.environment(**variables),
        preexec_fn=lambda: systems.become(system),
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    return child, report.exists() and json.loads(report.read_text())


def write_script(home, code, start=STEP):
    (home.work / "train.py").write_text(start + textwrap.dedent(code))
    return home.state()


@pytest.mark.parametrize(
    "system", ["overlay", pytest.param("landlock", marks=slow), pytest.param("tracer", marks=slow)]
)
def test_a_script_that_saves_changes_nothing_and_is_planned_alike_twice(home, system):
    for name in ("scripted.pt", "features.npy", "real.pt"):
        (home.work / name).write_text("real")
    (home.work / "latest.pt").symlink_to("real.pt")
    script = """
        import numpy
        assert not os.path.exists("last.pt")
        for _ in torch.utils.data.DataLoader(torch.ones(2, 8), num_workers=1):
            features = step()
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "scripted.pt")
        numpy.save("features.npy", features.numpy())
        for name in "last.pt", "latest.pt":
            torch.save(model.state_dict(), name)
            model.load_state_dict(torch.load(name))
        while True:
            step()
    """
    before = write_script(home, script)
    child, report = systolic_plan(home, system, "--tpu v6e-1 --dry --quick --steps 3")
    assert child.returncode == 0 and "Traceback" not in child.stderr, child.stderr
    assert home.state() == before and report["programs"]
    assert (f"refused to change {home.work}/scripted.pt" in report["notes"][-1]) == (system == "tracer")
    if system != "overlay":
        assert systolic_plan(home, system, "--tpu v6e-1 --dry --quick --steps 3")[1] == report


@slow
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("os.mkdir('out'); step()", "before it had run anything, because the dry run refused to change"),
        ("step(); os.system('touch log'); 1 / 0", "ZeroDivisionError"),
        ("step(); os._exit(0)", "the script's process exited with 0"),
    ],
)
def test_a_refusal_is_not_mistaken_for_a_plan_nor_a_fault_for_a_refusal(home, script, message):
    before = write_script(home, script)
    child, report = systolic_plan(home, "tracer")
    assert (child.returncode, report, home.state()) == (1, False, before) and message in child.stderr, child.stderr


@slow
def test_each_trial_of_a_search_finds_the_real_files(home):
    (home.work / "state").write_text("real")
    script = """
        import os, torch, torch.distributed as dist
        assert open("state").read() == "real"
        os.remove("state")
        dist.init_process_group("tpu_dist")
        shard = torch.ones(40 * 2**13 // dist.get_world_size(), 2**15, device="tpu")
        dist.all_reduce(shard[0])
    """
    before = write_script(home, script, start="")
    child, _ = systolic_plan(home, "overlay", "--search")
    assert child.returncode == 0 and child.stderr.count("trying") > 1 and "failed" not in child.stdout, child.stderr
    assert home.state() == before


@slow
@pytest.mark.parametrize("system", ["overlay", "landlock"])
def test_the_hubs_files_are_cached_and_nothing_is_pushed_or_kept_of_a_map(home, system):
    config, revision = b'{"model_type": "gpt2", "n_layer": 1, "n_embd": 768, "vocab_size": 512}', "c" * 40

    def hub(method, path):
        return {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha1(config).hexdigest()}"'}, config

    (home.work / "rows.json").write_text('{"row": 0}')
    script = """
        import datasets, huggingface_hub, transformers
        config = transformers.GPT2Config.from_json_file(huggingface_hub.hf_hub_download("me/model", "config.json"))
        rows = datasets.Dataset.from_json("rows.json").map(lambda row: {"feature": step()[0].tolist()})
        assert os.path.exists(rows.cache_files[0]["filename"])
        transformers.GPT2Model(config).to("tpu").push_to_hub("me/model", token="made-up")
    """
    write_script(home, script)
    with server(hub) as (url, requests):
        child, report = systolic_plan(home, system, HF_ENDPOINT=url)
    assert child.returncode == 0 and f"refused to POST to {url}/api/" in report["notes"][-1], child.stderr
    assert {method for method, _ in requests} == {"HEAD", "GET"}
    cached = home.cache / "huggingface/hub/models--me--model"
    assert (cached / "snapshots" / (cached / "refs/main").read_text() / "config.json").read_bytes() == config
    assert not list(home.cache.rglob("*.arrow"))


@pytest.mark.parametrize(
    "save",
    [
        lambda weight, path: numpy.save(path, weight.cpu().numpy()),
        lambda weight, path: torch.save(weight, path),
        lambda weight, path: safetensors.torch.save_file({"weight": weight}, path),
    ],
)
def test_a_dry_block_is_refused_its_saves_and_says_so(tmp_path, save):
    (path := tmp_path / "real.npy").write_text("real")
    with pytest.raises(Exception, match="The dry plan refused to change"), plan("v6e", dry=True, quick=True):
        save(torch.ones(600, 600, device="tpu") * 2, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "real"
    save(torch.ones(2, device="tpu"), path)
    assert path.read_bytes() != b"real"


def test_a_dry_block_that_fails_leaves_no_work_to_run_for_real():
    with pytest.raises(ZeroDivisionError), plan("v6e", dry=True, quick=True):
        huge = torch.ones(2**18, 2**18, device="tpu") * 2
        _ = 1 / 0
    torch.tpu.synchronize()
    with pytest.raises(RuntimeError, match="dry plan"):
        huge[0, 0].item()
