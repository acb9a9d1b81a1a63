"""libtpu's variables on made-up hosts, and meshes over made-up slices. No plugin is loaded."""

import itertools
import os
import socket

import pytest
import torch
import torch.distributed as dist

from torch_systolic._host import availability, detection, launch, plugins
from torch_systolic._host.generations import GENERATIONS
from torch_systolic.distributed import _layout, _mesh, set_tpu_launch_env


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Gives the variables of a host with chips. The real ones, TPU_SKIP_MDS_QUERY among them, stay as they are."""

    def make(generation, chips, **variables):
        found = detection.Chips(next(one for one in GENERATIONS if one.name == generation), chips, chips)
        (tmp_path / "libtpu.so").touch()
        monkeypatch.setattr(detection, "find", lambda: found)
        monkeypatch.setattr(availability, "answer_to_local_rank", lambda index: None)
        monkeypatch.setattr(os, "environ", {"TPU_LIBRARY_PATH": str(tmp_path / "libtpu.so"), **variables})
        return os.environ

    return make


def torchrun(rank, nodes, per_node):
    numbers = {"RANK": rank, "WORLD_SIZE": nodes * per_node, "LOCAL_RANK": rank % per_node}
    return {name: str(value) for name, value in {**numbers, "LOCAL_WORLD_SIZE": per_node}.items()}


@pytest.mark.parametrize(
    ("generation", "chips", "size", "bounds"),
    [("v4", 4, 4, "2,2,1"), ("v5p", 4, 2, "1,2,1"), ("v6e", 8, 8, "2,4,1"), ("tpu7x", 4, 8, "2,2,1,2")],
)
def test_torchrun_alone_gives_a_rank_one_device_of_its_host(host, generation, chips, size, bounds):
    variables = host(generation, chips, **torchrun(1, 1, size))
    plugins.choose_plugin()
    expected = {
        "TPU_VISIBLE_CHIPS": "1",
        "TPU_PROCESS_BOUNDS": bounds,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1,1" if generation == "tpu7x" else "1,1,1",
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{8476 + rank}" for rank in range(size)),
        "TPU_PROCESS_PORT": "8477",
        "CLOUD_TPU_TASK_ID": "1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": "--xla_tpu_use_enhanced_launch_barrier=false",
    }
    assert {name: variables[name] for name in expected} == expected
    before = dict(variables)
    plugins.choose_plugin()
    assert variables == before


@pytest.mark.parametrize(
    ("generation", "per_node", "stated", "bounds"),
    [
        ("v4", 4, {"TPU_HOST_BOUNDS": "1,1,2", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, "2,2,2"),
        ("v6e", 4, {"TPU_TOPOLOGY": "4x2"}, "4,2,1"),
        ("v6e", 4, {}, "2,4,1"),
        ("tpu7x", 8, {}, "2,2,2,2"),
    ],
)
def test_hosts_keep_the_slices_order_whatever_torchruns_is(host, generation, per_node, stated, bounds):
    named = {"TPU_WORKER_HOSTNAMES": "a, b", "TPU_WORKER_ID": "1"}
    variables = host(generation, 4, **torchrun(2, 2, per_node), **named, **stated)
    plugins.choose_plugin()
    assert (variables["TPU_PROCESS_BOUNDS"], variables["CLOUD_TPU_TASK_ID"]) == (bounds, str(per_node + 2))
    assert variables["TPU_PROCESS_ADDRESSES"].split(",")[per_node + 2] == f"b:{variables['TPU_PROCESS_PORT']}"


def test_hosts_that_nobody_listed_find_each_other_in_the_store(host, monkeypatch):
    store = dist.HashStore()
    store.set("tpu_hosts/1", '[0, "pod-w-0"]')
    monkeypatch.setattr(socket, "gethostname", lambda: "pod-w-1")
    variables = host("v5e", 4)
    launch.claim_device(3, 8, store)
    assert variables["TPU_PROCESS_ADDRESSES"].split(",")[3:5] == ["pod-w-0:8479", "pod-w-1:8476"]
    assert (variables["CLOUD_TPU_TASK_ID"], variables["TPU_VISIBLE_CHIPS"]) == ("7", "3")


def test_ranks_inherit_what_their_launcher_has_set(host):
    variables = host("v6e", 8, TPU_VISIBLE_CHIPS="4,5,6,7")
    set_tpu_launch_env()
    assert variables["TPU_PROCESS_BOUNDS"] == "2,2,1"
    assert "CLOUD_TPU_TASK_ID" not in variables
    launch.claim_device(2, 4, dist.HashStore())
    assert (variables["TPU_VISIBLE_CHIPS"], variables["TPU_PROCESS_PORT"]) == ("6", "8478")


@pytest.mark.parametrize(
    ("generation", "chips", "nodes", "per_node", "stated", "sizes"),
    [
        ("v6e", 8, 1, 3, {}, "1 or 4 or 8 on this host"),
        ("v6e", 4, 1, 8, {}, "1 or 4 on this host"),
        ("v6e", 4, 3, 4, {}, "Several hosts take 4 processes each, and TPU_TOPOLOGY"),
        ("v6e", 4, 2, 4, {"TPU_WORKER_HOSTNAMES": "a,b,c,d"}, r"1 or 16 \(torchrun --nnodes 4 --nproc-per-node 4\)"),
        ("v5p", 4, 1, 4, {"TPU_TOPOLOGY": "2x2x2"}, "1 or 8 "),
        ("v2/v3", 4, 1, 8, {}, "1 on this host"),
    ],
)
def test_a_world_that_does_not_fit_is_refused_with_the_sizes_that_do(
    host, generation, chips, nodes, per_node, stated, sizes
):
    host(generation, chips, **torchrun(0, nodes, per_node), **stated)
    for attempt in (plugins.choose_plugin, lambda: set_tpu_launch_env(nnodes=nodes, nproc_per_node=per_node)):
        with pytest.raises(RuntimeError, match=f"world size of {nodes * per_node} .*The sizes that do: .*{sizes}"):
            attempt()


def test_the_cpu_plugin_needs_no_variables(host):
    variables = host("v6e", 4, TORCH_TPU_PLATFORM="cpu", **torchrun(0, 1, 3))
    before = dict(variables)
    set_tpu_launch_env(nproc_per_node=3)
    plugins.choose_plugin()
    assert variables == before


@pytest.mark.parametrize(
    ("grid", "shape"),
    [
        ((2, 4, 1, 1), (8,)),
        ((2, 4, 1, 1), (2, 4)),
        ((16, 16, 1, 1), (4, 8, 8)),
        ((4, 4, 4, 1), (4, 16)),
        ((2, 2, 2, 2), (8, 2)),
    ],
)
def test_groups_along_a_meshs_last_dimension_are_paths_of_neighbours(grid, shape):
    places = torch.tensor(list(itertools.product(*map(range, grid))))
    places = places[torch.randperm(len(places))]
    mesh = _mesh.arrange(places.tolist(), shape)
    assert mesh.shape == shape
    assert sorted(mesh.flatten().tolist()) == list(range(len(places)))
    steps = places[mesh].diff(dim=-2).abs()
    assert (steps.sum(-1) == 1).all()
    assert grid[-1] == 1 or (steps[..., -1] == 1).all()


def test_a_mesh_must_hold_every_rank():
    assert _mesh.arrange([[]] * 4, (2, 2)).tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match=r"\[3, 2\] does not hold the 4 ranks"):
        _mesh.arrange([[]] * 4, (3, 2))
    with pytest.raises(RuntimeError, match="init_process_group"):
        torch.tpu.distributed.topology_aware_mesh((1,))


def test_a_subgroups_program_names_every_device():
    devices = (16, 10, 12, 11, 17, 13, 15, 14)
    for column in ((10, 12, 14, 16), (11, 13, 15, 17)):
        assert _layout.layout_of(devices, (column,)) == (list(range(10, 18)), [0, 2, 4, 6, 1, 3, 5, 7], 4)
    assert _layout.completed(devices, ((12, 11),)) == [(10, 13), (12, 11), (14, 15), (16, 17)]
