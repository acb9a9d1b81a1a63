"""Which servers a traced dry run may reach: its proxy, and those that it has started itself."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_systolic._sandbox import calls
from torch_systolic._sandbox.journal import Journal

_HTTP_OR_TLS = re.compile(rb"[A-Z]{3,7} |\x17\x03")


class _Socket(NamedTuple):
    port: int
    is_listening: bool
    has_local_peer: bool


class Connections:
    """Sockets go by the names that /proc gives them. A method that judges returns an errno, or 0."""

    def __init__(self, journal: Journal, proxy_port: int | None) -> None:
        self.servers: set[str] = set()
        self._journal, self._proxy_port = journal, proxy_port
        sockets = dict(_tcp_sockets())
        served = {one.port for one in sockets.values() if one.is_listening}
        # The connections that were opened to servers before the run.
        self._clients = {name: one for name, one in sockets.items() if one.port not in served}

    def judge_address(self, address: bytes) -> int:
        (family,) = struct.unpack_from("H", address)
        if family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        (port,) = struct.unpack_from("!H", address, 2)
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        is_ours = port == self._proxy_port or any(
            one.port == port for name, one in _tcp_sockets() if name in self.servers
        )
        if is_ours and _is_local(family, host):
            return 0
        # The C library connects to port 0 to rank addresses, and sends nothing.
        if port:
            self._journal.note("look up a server" if port == 53 else f"connect to {host} port {port}")
        return errno.ENETUNREACH

    def judge_send(self, call: calls.Call, name: str) -> int:
        if (client := self._clients.get(name)) is None:
            return 0
        # A notebook or debugger may be talking to its front end, and that goes on.
        if client.has_local_peer and call.number in (calls.WRITE, calls.SENDTO):
            start = call.read(call.arguments[1], min(8, call.arguments[2]))
            if not _HTTP_OR_TLS.match(start):
                return 0
        self._journal.note("send to a server")
        return errno.ENETUNREACH


def _tcp_sockets() -> Iterator[tuple[str, _Socket]]:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        for line in Path(table).read_text().splitlines()[1:] if os.path.exists(table) else ():
            _, local, remote, state, *_, inode = line.split()[:10]
            words = remote.partition(":")[0]
            peer = ipaddress.ip_address(b"".join(bytes.fromhex(word)[::-1] for word in re.findall(".{8}", words)))
            is_local = (getattr(peer, "ipv4_mapped", None) or peer).is_loopback
            yield f"socket:[{inode}]", _Socket(int(local.partition(":")[2], 16), state == "0A", is_local)


def _is_local(family: int, host: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.bind((host, 0))
        return True
    return False
