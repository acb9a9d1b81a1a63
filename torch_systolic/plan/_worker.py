"""The process that holds libtpu. It answers pickled requests on a socket until that closes."""

import sys
from multiprocessing.connection import Connection

import torch

from torch_systolic._host.slices import UnknownTpuError, find_target


def serve(tpu: str, connection: Connection) -> None:
    try:
        topology = find_target(tpu).load_topology()
    except (RuntimeError, UnknownTpuError) as error:
        connection.send(error)
        return
    connection.send(topology.device_attributes())
    while True:
        try:
            stablehlo, options = connection.recv()
        except EOFError:
            return
        try:
            connection.send(topology.compile(stablehlo, options))
        except (RuntimeError, torch.OutOfMemoryError) as error:
            connection.send(error)


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
