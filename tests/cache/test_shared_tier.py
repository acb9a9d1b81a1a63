"""The tier that a team shares: a folder, and an S3 server on loopback."""

import json
import shutil
import socket
import urllib.request

import pytest

from tests.cache.processes import assert_warns_once, entries
from torch_systolic._runtime.cache.shared_cache_worker import Store

COLD, WARM = (1, 0, []), (0, 1, [])
ROOT = "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"


def s3(port, root):
    """The endpoint and keys are given outright, so the client looks for no others."""
    client = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "dummy", "secret": "dummy"}
    client |= {"client_kwargs": {"region_name": "us-east-1"}, "config_kwargs": {"proxies": {}}}
    return {ROOT: root, "FSSPEC_S3": json.dumps(client), "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def s3_port():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"http://127.0.0.1:{port}/team", method="PUT")).close()
    yield port
    server.stop()


def test_an_object_store_warms_another_machine(run, folder, s3_port):
    tier = s3(s3_port, "s3://team/programs")
    assert run(**tier) == COLD
    shutil.rmtree(folder)
    assert run(**tier) == WARM
    assert run() == WARM


def test_a_missing_bucket(run, s3_port):
    assert_warns_once(run(**s3(s3_port, "s3://nobody/programs")), "adds nothing to it")


def test_a_store_that_never_answers(run):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        tier = s3(silent.getsockname()[1], "s3://team")
        assert_warns_once(run(**tier, TORCH_TPU_SHARED_CACHE_TIMEOUT=1), "no answer in 1 s")
    assert run() == WARM


def test_a_folder_gets_what_was_compiled_before_it_was_named(run, folder, tmp_path):
    tier = {ROOT: tmp_path / "team" / "programs"}
    assert [run(), run(**tier)] == [COLD, WARM]
    shutil.rmtree(folder)
    assert run(**tier) == WARM
    assert list(tier[ROOT].iterdir()) == entries(tier[ROOT])


def test_a_damaged_entry_is_replaced(run, folder, tmp_path):
    tier = {ROOT: (tmp_path / "team").as_uri()}
    run(**tier)
    (path,) = entries(tmp_path / "team")
    path.write_bytes(path.read_bytes()[:-1])
    shutil.rmtree(folder)
    assert_warns_once(run(**tier), "checksum is wrong")
    shutil.rmtree(folder)
    assert run(**tier) == WARM


def test_an_unknown_protocol_is_named_without_its_password(run):
    outcome = run(**{ROOT: "nonesuch://me:hunter2@127.0.0.1/programs"})
    assert_warns_once(outcome, "Protocol not known: nonesuch")
    assert "hunter2" not in outcome.warnings[0]


def test_a_worker_that_cannot_start(run, tmp_path):
    assert_warns_once(run("import sys; sys.executable = '/nonesuch'", **{ROOT: tmp_path}), "has ended")


def test_an_fsspec_from_before_2024_serves(tmp_path, monkeypatch):
    monkeypatch.delattr("fsspec.url_to_fs")
    store = Store(str(tmp_path), patience=10)
    store.store("name", b"entry", replaces=False)
    assert (store.fetch("name"), store.trouble) == (b"entry", "")
