"""libtpu's variables for one process a device, derived from torchrun's. It reads them once, as it loads."""

import json
import math
import os
import re
import socket
from collections.abc import Sequence

from torch._C._distributed_c10d import Store, TCPStore

from torch_systolic._host import availability, detection, environment, libtpu
from torch_systolic._host.slices import UnknownTpuError, find_target

# What `init_process_group` calls the backend. The first is the device's default.
BACKEND_NAMES = ("tpu_dist", "tpu")
_FIRST_PORT = 8476
_MOST_RANKS = 10**6
# By generation and by the number of processes. A fourth part counts the devices of a chip.
_ONE_HOST = {
    "v4": {4: "2,2,1"},
    "v5p": {2: "1,2,1", 4: "2,2,1"},
    "v5e": {4: "2,2,1", 8: "2,4,1"},
    "v6e": {4: "2,2,1", 8: "2,4,1"},
    "tpu7x": {2: "1,1,1,2", 4: "1,2,1,2", 8: "2,2,1,2"},
    "8i": {2: "1,1,1,2", 4: "2,1,1,2", 8: "4,1,1,2"},
    "8t": {2: "1,2,1", 4: "2,2,1"},
}


def set_tpu_launch_env(*, nnodes: int | None = None, nproc_per_node: int | None = None) -> None:
    """Checks that a job fits the slice, and describes the slice in the environment that its ranks will inherit.

    For a launcher to call before it starts them; ranks would do the same by themselves. The defaults are all hosts in
    TPU_WORKER_HOSTNAMES and all devices of each. Without a chip there is nothing to set.
    """
    for name, value in (("nnodes", nnodes), ("nproc_per_node", nproc_per_node)):
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise ValueError(f"{name} is {value!r}; pass a whole number from 1 up")
    if (chips := _usable_chips()) is None:
        return
    hosts = _listed_hosts()
    nodes, per_node = nnodes or len(hosts) or 1, nproc_per_node or _devices_on_host(chips)
    if nodes * per_node > 1:
        _set_bounds(_bounds(chips, nodes, per_node))
        _list_addresses(["localhost"] if nodes == 1 else hosts, per_node)


def describe_this_process(chips: detection.Chips) -> None:
    """Just before libtpu loads, which may be before `init_process_group`."""
    if environment.text("WORLD_SIZE") and environment.text("RANK"):
        size = environment.integer("WORLD_SIZE", default=1, least=1, most=_MOST_RANKS)
        if size == 1:
            _stand_alone(chips)
        else:
            claim_device(environment.integer("RANK", default=0, least=0, most=size - 1), size, None)
    elif libtpu.visible_entries(chips) == 1 and not environment.text("TPU_PROCESS_BOUNDS"):
        _stand_alone(chips)


def shape_on_host(chips: detection.Chips, devices: int | None) -> tuple[int, ...]:
    """How that many of one host's devices lie along the axes. None means all."""
    generation = chips.generation
    shapes = {1: _bounds_of_one(chips), **_ONE_HOST.get(generation.name, {})}
    on_host = chips.usable * generation.devices_per_entry
    count, counts = on_host if devices is None else devices, [one for one in shapes if one <= on_host]
    if count not in counts:
        raise ValueError(f"{count!r} devices of this TPU {generation.name} host form no slice; ask for one of {counts}")
    return tuple(map(int, shapes[count].split(",")))


def _bounds_of_one(chips: detection.Chips) -> str:
    return "1,1,1,1" if chips.generation.devices_per_chip > chips.generation.devices_per_entry else "1,1,1"


def has_peers() -> bool:
    """Whether libtpu will connect to other processes, once this one has been described."""
    bounds = _numbers("TPU_PROCESS_BOUNDS") or _numbers("TPU_HOST_BOUNDS")
    return (math.prod(bounds) if bounds else len(_listed_hosts())) > 1


def _stand_alone(chips: detection.Chips) -> None:
    """Makes one device a slice of its own. libtpu would otherwise wait for those who hold the others."""
    _set_bounds(_bounds_of_one(chips))
    entry = [*libtpu.visible(), "0"][0]
    os.environ.update(TPU_VISIBLE_CHIPS=entry, TPU_VISIBLE_DEVICES=entry)


def claim_device(rank: int, world_size: int, store: Store | None) -> None:
    """Gives this process one device of the slice, unless its launcher has."""
    chips = _usable_chips()
    is_claimed = environment.text("CLOUD_TPU_TASK_ID") and environment.text("TPU_PROCESS_PORT")
    if chips is None or world_size == 1 or (is_claimed and len(_addresses()) in (0, world_size)):
        return
    usual = min(world_size, _devices_on_host(chips))
    per_node = environment.integer("LOCAL_WORLD_SIZE", default=usual, least=1, most=world_size)
    local_rank = environment.integer("LOCAL_RANK", default=rank % per_node, least=0, most=per_node - 1)
    if world_size % per_node != 0:
        raise _misfit(chips, f"a world size of {world_size}")
    nodes = world_size // per_node
    bounds = _bounds(chips, nodes, per_node)
    hosts, worker = (["localhost"], 0) if nodes == 1 else _find_hosts(rank // per_node, nodes, store)
    _set_bounds(bounds)
    _list_addresses(hosts, per_node)

    task = worker * per_node + local_rank
    visible = libtpu.visible()
    chip = visible[local_rank % len(visible)] if visible else str(local_rank)
    os.environ.update(TPU_VISIBLE_CHIPS=chip, TPU_VISIBLE_DEVICES=chip, CLOUD_TPU_TASK_ID=str(task))
    os.environ["TPU_PROCESS_PORT"] = _addresses()[task].rpartition(":")[2]
    availability.answer_to_local_rank(local_rank)


def _usable_chips() -> detection.Chips | None:
    chips = detection.find()
    return chips if chips and chips.usable and availability.runs_on_chips() else None


def _addresses() -> list[str]:
    return environment.items("TPU_PROCESS_ADDRESSES")


def _listed_hosts() -> list[str]:
    of_addresses = (address.rpartition(":")[0] or address for address in _addresses())
    return environment.items("TPU_WORKER_HOSTNAMES") or list(dict.fromkeys(of_addresses))


def _devices_on_host(chips: detection.Chips) -> int:
    """One visible chip is a launcher's choice for this rank, and says nothing of the others."""
    usable = libtpu.visible_entries(chips) if len(libtpu.visible()) > 1 else chips.usable
    return usable * chips.generation.devices_per_entry


def _numbers(name: str) -> list[int] | None:
    value = environment.text(name)
    if value is not None and not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*){1,3}", value.strip()):
        raise ValueError(f"{name} is {value!r}; set it to the sizes of two to four axes, or unset it")
    return None if value is None else [int(size) for size in re.split("[,x]", value)]


def _stated_shape(chips: detection.Chips) -> list[int] | None:
    """The slice's devices along each axis, if the environment tells."""
    if chosen := _numbers("TPU_PROCESS_BOUNDS"):
        return chosen
    hosts, per_host = _numbers("TPU_HOST_BOUNDS"), _numbers("TPU_CHIPS_PER_HOST_BOUNDS")
    shape = [a * b for a, b in zip(hosts, per_host, strict=False)] if hosts and per_host else _numbers("TPU_TOPOLOGY")
    return _with_cores(chips, shape) if shape else None


def _usual_shape(chips: detection.Chips, devices: int) -> list[int] | None:
    generation = chips.generation
    units = devices // generation.devices_per_chip * generation.cloud_units_per_chip
    try:
        return _with_cores(chips, find_target(f"{generation.name}-{units}").bounds)
    except UnknownTpuError:
        return None


def _with_cores(chips: detection.Chips, shape: Sequence[int]) -> list[int]:
    cores = chips.generation.devices_per_chip
    return [*shape, 1][:3] + ([cores] if cores > 1 else [])


def _bounds(chips: detection.Chips, nodes: int, per_node: int) -> str:
    generation, devices, size = chips.generation, _devices_on_host(chips), nodes * per_node
    shape = _stated_shape(chips)
    if nodes == 1 and _hosts_in_slice(chips) == 1:
        if shape and math.prod(shape) == size <= devices and environment.text("TPU_PROCESS_BOUNDS"):
            return ",".join(map(str, shape))
        if size in _sizes_on_one_host(chips) and not environment.text("TPU_PROCESS_BOUNDS"):
            return _ONE_HOST[generation.name][size]
    elif per_node == devices and len(_listed_hosts()) in (0, nodes) and generation.name in _ONE_HOST:
        shape = shape or _usual_shape(chips, size)
        if shape and math.prod(shape) == size:
            return ",".join(map(str, shape))
    raise _misfit(chips, f"a world size of {size} ({nodes} x {per_node} processes)")


def _hosts_in_slice(chips: detection.Chips) -> int:
    return len(_listed_hosts()) or max(math.prod(_stated_shape(chips) or []) // _devices_on_host(chips), 1)


def _sizes_on_one_host(chips: detection.Chips) -> list[int]:
    sizes = [size for size in _ONE_HOST.get(chips.generation.name, {}) if size <= _devices_on_host(chips)]
    return [1, *(size for size in sizes if size != 4 or not _first_four_are_no_slice(chips))]


def _first_four_are_no_slice(chips: detection.Chips) -> bool:
    """On a v5e host of eight, chips 0 to 3 form neither a square nor a row. The user may have listed others."""
    return chips.generation.name == "v5e" and chips.usable == 8 and len(libtpu.visible()) in (0, 8)


def _misfit(chips: detection.Chips, what: str) -> RuntimeError:
    devices, hosts = _devices_on_host(chips), _hosts_in_slice(chips)
    if hosts > 1:
        fits = f"1 or {hosts * devices} (torchrun --nnodes {hosts} --nproc-per-node {devices})"
    elif chosen := _numbers("TPU_PROCESS_BOUNDS"):
        fits = f"1 or {math.prod(chosen)}, since TPU_PROCESS_BOUNDS is set"
    else:
        fits = (
            f"{' or '.join(map(str, _sizes_on_one_host(chips)))} on this host. Several hosts take {devices} processes "
            "each, and TPU_TOPOLOGY (such as 2x6) unless the slice has a usual shape"
        )
        if _first_four_are_no_slice(chips):
            fits += ". Chips 0 to 3 form no slice here, so for 4 list four that form a square in TPU_VISIBLE_CHIPS"
    cause = f"{_one_slice_only()}. " if (environment.text("MEGASCALE_NUM_SLICES") or "1") != "1" else ""
    return RuntimeError(f"{what} does not fit this TPU {chips.generation.name} slice. {cause}The sizes that do: {fits}")


def _one_slice_only() -> str:
    slices = environment.text("MEGASCALE_NUM_SLICES")
    return f"MEGASCALE_NUM_SLICES is {slices}, but a job cannot span several slices; start it on the hosts of one"


def _set_bounds(bounds: str) -> None:
    one_chip = ",".join("1" for _ in bounds.split(","))
    # libtpu has an older name for each of these, which a TPU VM sets for one process a host.
    os.environ.update(TPU_PROCESS_BOUNDS=bounds, TPU_HOST_BOUNDS=bounds, ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.update(TPU_CHIPS_PER_PROCESS_BOUNDS=one_chip, TPU_CHIPS_PER_HOST_BOUNDS=one_chip)


def _list_addresses(hosts: Sequence[str], per_node: int) -> None:
    """A list with an entry for each rank is kept. GKE presets one with an entry for each container."""
    if hosts and len(_addresses()) != len(hosts) * per_node:
        ports = range(_FIRST_PORT, _FIRST_PORT + per_node)
        os.environ["TPU_PROCESS_ADDRESSES"] = ",".join(f"{host}:{port}" for host in hosts for port in ports)


def _find_hosts(node: int, nodes: int, store: Store | None) -> tuple[list[str], int]:
    """The hosts in the slice's order, which need not be torchrun's, and this one's place among them."""
    name = socket.gethostname()
    # A TPU VM's name ends in its worker id.
    suffix = re.search(r"-w-(\d+)$", name.partition(".")[0])
    worker = environment.integer("TPU_WORKER_ID", default=int(suffix[1]) if suffix else node, least=0, most=nodes - 1)
    if listed := _listed_hosts():
        return listed, worker
    store = store or _torchruns_store()
    store.set(f"tpu_hosts/{node}", json.dumps([worker, name, environment.text("MEGASCALE_SLICE_ID") or ""]))
    found = sorted(json.loads(text) for text in store.multi_get([f"tpu_hosts/{one}" for one in range(nodes)]))
    if len({slice_id for _, _, slice_id in found}) > 1:
        raise RuntimeError(f"the hosts belong to different slices. {_one_slice_only()}")
    if (workers := [one for one, _, _ in found]) != list(range(nodes)):
        raise RuntimeError(f"the hosts have the worker ids {workers}; set TPU_WORKER_ID to 0, 1, ... in slice order")
    return [host for _, host, _ in found], worker


def _torchruns_store() -> Store:
    if environment.text("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise RuntimeError(
            "the TPU was used before the hosts of its slice knew each other; call init_process_group first, or set "
            "TPU_WORKER_HOSTNAMES"
        )
    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
