"""Answers the requests of plugin.cc with jaxlib's CPU client. It runs in the gate's own Python, which has no PyTorch.

A message is a list of byte strings. A request holds the handles that the plugin has freed, a method of `Worker`, and
its arguments. A reply holds the name of a status code, and then the results or the error's text.
"""

import array
import ctypes
import itertools
import marshal
import os
import re
import signal
import socket
import sys
import threading
import time

# Programs arrive with a TPU's options, so what only XLA's CPU code generator needs is set here.
# csrc/exec/compile_options.cc has the reasons. None of these changes the simplifier or the partitioner.
CPU_FLAGS = (
    "--xla_cpu_enable_fast_min_max=false",
    "--xla_disable_hlo_passes=cse_barrier_expander,small-while-loop-hoisting",
)
# XLA reports named shardings only if the options hold its debug options. JAX's do and ours do not, but libtpu may add
# them. With this variable the worker adds XLA's defaults.
NAMES_SHARDINGS = os.environ.get("GATE_NAMED_SHARDINGS") == "1"
os.environ["XLA_FLAGS"] = " ".join([*CPU_FLAGS, os.environ.get("XLA_FLAGS", "")])
os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1", OPENBLAS_NUM_THREADS="1", TPU_SKIP_MDS_QUERY="1")

import jax  # noqa: E402
import jaxlib.version  # noqa: E402
import numpy as np  # noqa: E402
from jaxlib import _jax, xla_client  # noqa: E402


def integers(data):
    return array.array("q", bytes(data)).tolist()


def packed(values):
    return array.array("q", values).tobytes()


class Executable:
    """jaxlib's Python cannot launch a portable executable, so that is compiled anew for each device that runs it."""

    def __init__(self, client, text, options, serialized=None):
        self.client, self.text, self.options, self._by_devices = client, text, options, {}
        assignment = self._parsed_options().device_assignment
        self.replicas = assignment.replica_count() if assignment else 1
        self.is_portable = self._parsed_options().compile_portable_executable
        self.first = self.on([0] if self.is_portable else _devices_of(assignment), serialized)

    def _parsed_options(self):
        options = xla_client.CompileOptions.ParseFromString(self.options)
        if NAMES_SHARDINGS:
            # Reading the property fills it in.
            _ = options.executable_build_options.debug_options
        return options

    def on(self, ids, serialized=None):
        if tuple(ids) not in self._by_devices:
            options = self._parsed_options()
            if self.is_portable:
                options.compile_portable_executable = False
                options.device_assignment = xla_client.DeviceAssignment.create(np.array([ids]))
            elif self._by_devices:
                raise ValueError(f"the program was compiled for the devices {next(iter(self._by_devices))}, not {ids}")
            devices = xla_client.DeviceList(tuple(self.client.devices()[one] for one in ids))
            if serialized is None:
                self._by_devices[tuple(ids)] = self.client.compile_and_load(self.text, devices, options)
            else:
                self._by_devices[tuple(ids)] = self.client.deserialize_executable(serialized, devices, options)
        return self._by_devices[tuple(ids)]

    def module(self):
        return self.first.hlo_modules()[0].as_serialized_hlo_module_proto()


def _devices_of(assignment):
    """jaxlib shows a DeviceAssignment's ids only in its text, as `Computation0{3 1}`."""
    return [int(one) for ids in re.findall(r"\{([\d ]+)\}", str(assignment)) for one in ids.split()]


class Worker:
    def __init__(self):
        self.objects, self._handles = {}, itertools.count(1)

    def _keep(self, one):
        self.objects[handle := next(self._handles)] = one
        return handle

    def _find(self, handle):
        return self.objects[integers(handle)[0]]

    def start(self, device_count):
        self.client = xla_client.make_cpu_client(asynchronous=False, num_devices=integers(device_count)[0])
        self.devices = self.client.devices()
        version = " ".join(["jaxlib", jaxlib.version.__version__, *CPU_FLAGS, *["named shardings"] * NAMES_SHARDINGS])
        return version.encode(), self.devices[0].device_kind.encode()

    def _put(self, host, device):
        device = self.devices[device]
        aval, sharding = jax.core.ShapedArray(host.shape, host.dtype), xla_client.SingleDeviceSharding(device)
        semantics = xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL
        return _jax.batched_device_put(aval, sharding, [host], [device], True, True, semantics, True)

    def _copy(self, buffer, device):
        return self._put(np.frombuffer(_contents(buffer), buffer.dtype).reshape(buffer.shape), device)

    def upload(self, dtype, sizes, device, data):
        host = np.frombuffer(data, dtype.decode()).reshape(integers(sizes))
        return [packed([self._keep(self._put(host, integers(device)[0]))])]

    def download(self, handle):
        return [_contents(self._find(handle))]

    def copy(self, handle, device):
        return [packed([self._keep(self._copy(self._find(handle), integers(device)[0]))])]

    def compile(self, text, options):
        return self._describe(Executable(self.client, text.decode(), bytes(options)))

    def serialize(self, handle):
        one = self._find(handle)
        return [marshal.dumps((one.text, one.options, one.first.serialize()))]

    def load(self, serialized):
        return self._describe(Executable(self.client, *marshal.loads(serialized)))

    def _describe(self, executable):
        result = xla_client.XlaComputation(executable.module()).program_shape().result_shape()
        sizes = [shape.dimensions() for shape in (result.tuple_shapes() if result.is_tuple() else [result])]
        memory = executable.first.get_compiled_memory_stats()
        kinds = ("generated_code", "argument", "output", "alias", "temp")
        return (
            packed([self._keep(executable)]),
            packed(map(len, sizes)),
            packed(itertools.chain(*sizes)),
            packed(getattr(memory, f"{kind}_size_in_bytes") for kind in kinds),
        )

    def module(self, handle):
        return [self._find(handle).module()]

    def execute(self, handle, devices, inputs, withheld):
        """The handles of inputs and outputs are by device, and then by position. It also says which were consumed."""
        executable, devices = self._find(handle), integers(devices)
        if executable.replicas > 1:
            raise NotImplementedError("UNIMPLEMENTED: the gate does not run the collectives of torch.distributed")
        loaded = executable.on(devices) if devices else executable.first
        devices = loaded.local_devices()
        buffers = [self.objects[one] for one in integers(inputs)]
        count, withheld = len(buffers) // len(devices), set(integers(withheld))
        # To jaxlib each argument is one array. Called replicated, it passes its tiles on as they are.
        sharding = xla_client.GSPMDSharding(devices, xla_client.HloSharding.replicate())
        arguments = []
        for position in range(count):
            tiles = buffers[position::count]
            if [tile.device for tile in tiles] != devices:
                raise ValueError(f"argument {position} is on {[tile.device for tile in tiles]}, and not on {devices}")
            # jaxlib's Python cannot withhold a donation either, so it is given a copy.
            tiles = [self._copy(tile, tile.device.id) for tile in tiles] if position in withheld else tiles
            is_whole = len(tiles) == 1
            arguments.append(tiles[0] if is_whole else xla_client.ArrayImpl(tiles[0].aval, sharding, tiles, True, True))
        results = loaded.execute_sharded(arguments).disassemble_into_single_device_arrays()
        outputs = [tiles[partition].block_until_ready() for partition in range(len(devices)) for tiles in results]
        return packed(map(self._keep, outputs)), packed(buffer.is_deleted() for buffer in buffers)


def _contents(buffer):
    """NumPy's view of a buffer would be cached, and would stop its donation."""
    size = buffer.block_until_ready().nbytes
    return bytes((ctypes.c_char * size).from_address(buffer.unsafe_buffer_pointer())) if size else b""


def _receive(stream):
    """Gives nothing once the plugin has closed its end."""
    count = integers(stream.read(8))
    return count and [stream.read(size) for size in integers(stream.read(8 * count[0]))]


def _send(stream, parts):
    stream.writelines([packed([len(parts), *map(len, parts)]), *parts])
    stream.flush()


def _end_with(parent):
    """The socket alone would not tell: a compile does not read it, and the parent's forks keep it open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def main(parent):
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    # Ctrl-C reaches the whole process group, and the parent may go on after it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stream, worker = socket.socket(fileno=0).makefile("rwb"), Worker()
    while request := _receive(stream):
        freed, method, *arguments = request
        for handle in integers(freed):
            del worker.objects[handle]
        try:
            reply = [b"OK", *getattr(worker, method.decode())(*arguments)]
        except Exception as error:  # noqa: BLE001  (the plugin raises it)
            reply = [str(error).partition(":")[0].encode(), str(error).encode()]
        _send(stream, reply)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
