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
    [("v4", 4, 4, "2,2,1"), ("v5p", 4, 2, "1,2,1"), ("v6e", 8, 8, "2,4,1"), ("tpu7x", 8, 8, "2,2,1,2")],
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
    variables = host(generation, per_node, **torchrun(2, 2, per_node), **named, **stated)
    plugins.choose_plugin()
    assert (variables["TPU_PROCESS_BOUNDS"], variables["CLOUD_TPU_TASK_ID"]) == (bounds, str(per_node + 2))
    assert variables["TPU_PROCESS_ADDRESSES"].split(",")[per_node + 2] == f"b:{variables['TPU_PROCESS_PORT']}"


def test_hosts_that_nobody_listed_find_each_other_in_the_store(host, monkeypatch):
    store = dist.HashStore()
    store.set("tpu_hosts/1", '[0, "pod-w-0", ""]')
    monkeypatch.setattr(socket, "gethostname", lambda: "pod-w-1")
    variables = host("v5e", 4)
    launch.claim_device(3, 8, store)
    assert variables["TPU_PROCESS_ADDRESSES"].split(",")[3:5] == ["pod-w-0:8479", "pod-w-1:8476"]
    assert (variables["CLOUD_TPU_TASK_ID"], variables["TPU_VISIBLE_CHIPS"]) == ("7", "3")


@pytest.mark.parametrize("generation", ["v5e", "v6e"])
def test_ranks_inherit_what_their_launcher_has_set(host, generation):
    variables = host(generation, 8, TPU_VISIBLE_CHIPS="4,5,6,7")
    set_tpu_launch_env()
    assert variables["TPU_PROCESS_BOUNDS"] == "2,2,1"
    assert "CLOUD_TPU_TASK_ID" not in variables
    launch.claim_device(2, 4, dist.HashStore())
    assert (variables["TPU_VISIBLE_CHIPS"], variables["TPU_PROCESS_PORT"]) == ("6", "8478")


@pytest.mark.parametrize(
    ("generation", "chips", "nodes", "per_node", "stated", "sizes"),
    [
        ("v6e", 8, 1, 3, {}, "1 or 4 or 8 on this host"),
        ("v5e", 8, 1, 4, {}, "1 or 8 on this host.*Chips 0 to 3 form no slice here.*TPU_VISIBLE_CHIPS"),
        ("v5e", 8, 1, 4, {"TPU_VISIBLE_CHIPS": "0,1,2,3,4,5,6,7"}, "1 or 8 on this host"),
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


@pytest.mark.parametrize("names", [{}, {"TPU_WORKER_HOSTNAMES": "a,b"}, {"CLOUD_TPU_TASK_ID": "1"}])
def test_addresses_that_were_preset_for_each_host_become_one_for_each_rank(host, names):
    preset = {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_PROCESS_PORT": "8471", "TPU_WORKER_ID": "1"}
    variables = host("v6e", 4, **torchrun(6, 2, 4), **preset, **names)
    plugins.choose_plugin()
    assert variables["TPU_PROCESS_ADDRESSES"].split(",") == [f"{name}:{8476 + i}" for name in "ab" for i in range(4)]
    assert (variables["CLOUD_TPU_TASK_ID"], variables["TPU_PROCESS_PORT"]) == ("6", "8478")


def test_addresses_that_were_preset_for_each_rank_are_kept(host):
    addresses = ",".join(f"{name}:{9000 + i}" for name in "ab" for i in range(4))
    variables = host("v6e", 4, **torchrun(6, 2, 4), TPU_PROCESS_ADDRESSES=addresses)
    plugins.choose_plugin()
    assert (variables["TPU_PROCESS_ADDRESSES"], variables["TPU_PROCESS_PORT"]) == (addresses, "9002")


BARRIER, INSECURE = "xla_tpu_use_enhanced_launch_barrier", "slicebuilder_use_insecure_grpc"


def test_ranks_authenticate_each_other_unless_the_user_says_otherwise(host):
    variables = host("v6e", 4, **torchrun(0, 1, 4))
    assert f"--{INSECURE}=true" in plugins.choose_plugin().while_waiting
    assert INSECURE not in variables["LIBTPU_INIT_ARGS"]

    variables = host("v6e", 4, **torchrun(0, 1, 4), LIBTPU_INIT_ARGS=f"--undefok=theirs --{INSECURE}=true")
    for _ in range(2):
        assert INSECURE not in plugins.choose_plugin().while_waiting
        expected = [f"--{INSECURE}=true", f"--{BARRIER}=false", f"--undefok=theirs,{INSECURE}"]
        assert variables["LIBTPU_INIT_ARGS"].split() == expected

    host("v6e", 4)
    assert INSECURE not in plugins.choose_plugin().while_waiting


@pytest.mark.parametrize("preset", [f"--{BARRIER}=true", f"--{BARRIER}", f"--{BARRIER}=false --{BARRIER}=true"])
def test_ranks_turn_the_launch_barrier_off_and_say_so_once(host, preset):
    variables = host("v6e", 4, **torchrun(0, 1, 4), LIBTPU_INIT_ARGS=f"{preset} --theirs")
    assert [BARRIER in (plugins.choose_plugin().notice or "") for _ in range(2)] == [True, False]
    assert variables["LIBTPU_INIT_ARGS"] == f"--theirs --{BARRIER}=false"

    variables = host("v6e", 4, LIBTPU_INIT_ARGS=preset)
    plugins.choose_plugin()
    assert variables["LIBTPU_INIT_ARGS"] == preset


SLICES = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "0", "MEGASCALE_COORDINATOR_ADDRESS": "a"}


@pytest.mark.parametrize("world", [{}, torchrun(0, 1, 1), torchrun(0, 2, 4)])
def test_a_job_on_one_of_several_slices_does_not_wait_for_the_others(host, world):
    variables = host("v6e", 4, **world, **SLICES, TPU_WORKER_HOSTNAMES="a,b")
    plugins.choose_plugin()
    assert variables["SKIP_MEGASCALE_PJRT_CLIENT"] == "true"


def test_a_job_over_several_slices_is_refused_by_name(host):
    host("v6e", 4, **torchrun(0, 4, 4), **SLICES, TPU_WORKER_HOSTNAMES="a,b")
    with pytest.raises(RuntimeError, match=r"MEGASCALE_NUM_SLICES is 2.*cannot span several slices.*1 or 8 "):
        plugins.choose_plugin()

    # Two slices of one host look like one of two, until the hosts compare notes.
    store = dist.HashStore()
    store.set("tpu_hosts/1", '[1, "b", "1"]')
    host("v6e", 4, **SLICES)
    with pytest.raises(RuntimeError, match=r"different slices.*MEGASCALE_NUM_SLICES is 2"):
        launch.claim_device(0, 8, store)


@pytest.mark.parametrize(("generation", "entries", "one"), [("v6e", 4, "1,1,1"), ("tpu7x", 8, "1,1,1,1")])
@pytest.mark.parametrize(("how", "entry"), [({"TPU_VISIBLE_DEVICES": "2"}, "2"), (torchrun(0, 1, 1), "0")])
def test_one_device_of_a_pod_is_a_slice_of_its_own(host, generation, entries, one, how, entry):
    pod = {"TPU_HOST_BOUNDS": "2,2,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1", "TPU_WORKER_HOSTNAMES": "a,b,c,d"}
    variables = host(generation, entries, **how, **pod)
    plugins.choose_plugin()
    bounds = [f"TPU_{kind}_BOUNDS" for kind in ("PROCESS", "HOST", "CHIPS_PER_PROCESS", "CHIPS_PER_HOST")]
    assert [variables[name] for name in bounds] == [one] * 4
    assert variables["TPU_VISIBLE_CHIPS"] == variables["TPU_VISIBLE_DEVICES"] == entry
    assert variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1"
    assert availability.expected_device_count() == 1 and not launch.has_peers()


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
