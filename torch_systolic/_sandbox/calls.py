"""The system calls that take a path or write to a descriptor, by their numbers on x86-64."""

import os
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WRITE, MMAP, CONNECT, SENDTO, SENDMSG, BIND, LISTEN = 1, 9, 42, 44, 46, 49, 50
EXECVE, CHDIR, RMDIR, CREAT, UNLINKAT = 59, 80, 84, 85, 263
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# A verdict: the call is left out, and returns 0.
PRETEND = -1
_HERE, _DO_NOT_FOLLOW, _REMOVE_FOLDER = -100, 0x100, 0x200

# 0 lets a call go ahead, and an errno fails it. A mapping replaces arguments: bytes by their address.
Verdict = int | Mapping[int, bytes | int]


class Name(NamedTuple):
    """A path among a call's arguments."""

    path: int
    # The descriptor from which a relative path starts.
    folder: int | None = None
    # Whether the call means what a link leads to, and not the link.
    follows: bool = False
    # The flags that can turn that off.
    flags: int | None = None


_FIRST, _SECOND, _AT, _SECOND_AT = Name(0), Name(1), Name(1, 0), Name(3, 2)
_TARGET, _TARGET_AT = Name(0, follows=True), Name(1, 0, follows=True)
# open, creat and openat.
OPENS = {2: _TARGET, CREAT: _TARGET, 257: _TARGET_AT}
# mkdir, mknod and symlink, and their forms that take a folder.
MAKES = {83: _FIRST, 133: _FIRST, 88: _SECOND, 258: _AT, 259: _AT, 266: Name(2, 1)}
# rename and link. A new name for a real file would let the script write to it.
MOVES = {**dict.fromkeys((82, 86), (_FIRST, _SECOND)), **dict.fromkeys((264, 316, 265), (_AT, _SECOND_AT))}
# rmdir, unlink and unlinkat.
REMOVES = {RMDIR: _FIRST, 87: _FIRST, UNLINKAT: _AT}
CHANGES = {
    # lchown, lsetxattr, lremovexattr
    **dict.fromkeys((94, 189, 198), _FIRST),
    # truncate, chmod, chown, utime, utimes, setxattr, removexattr
    **dict.fromkeys((76, 90, 92, 132, 235, 188, 197), _TARGET),
    # Their forms that take a folder.
    **dict.fromkeys((268, 261), _TARGET_AT),
    **{number: Name(1, 0, True, flags) for number, flags in {452: 3, 260: 4, 280: 3, 463: 2, 466: 2, 469: 4}.items()},
}
LOOKS = {
    # stat, access, execve, chdir, statfs, getxattr, listxattr
    **dict.fromkeys((4, 21, EXECVE, CHDIR, 137, 191, 194), _TARGET),
    # lstat, readlink, lgetxattr, llistxattr
    **dict.fromkeys((6, 89, 192, 195), _FIRST),
    # readlinkat, faccessat; newfstatat, statx, faccessat2
    267: _AT,
    269: _TARGET_AT,
    **{number: Name(1, 0, True, flags) for number, flags in {262: 3, 332: 2, 439: 3}.items()},
}
# fchmod, fchown, fsetxattr and fremovexattr, which work on a file that is open for reading.
CHANGES_OPEN = (91, 93, 190, 199)
# The argument with the descriptor, for those and for the writes and sends, ftruncate and fallocate.
WRITES = {
    **dict.fromkeys((WRITE, 18, 20, 296, 328, 40, SENDTO, SENDMSG, 307, 77, 285, *CHANGES_OPEN), 0),
    **dict.fromkeys((275, 326), 2),
}
# openat2 and io_uring_setup, whose callers fall back on calls that can be judged.
ABSENT = (437, 425)


class Call(NamedTuple):
    """Its methods raise OSError for a bad descriptor or address."""

    thread: int
    number: int
    arguments: Sequence[int]

    def read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def link(self, argument: int | None) -> str:
        """The link in /proc for a descriptor, or for the working directory."""
        number = _HERE if argument is None else (self.arguments[argument] + 2**31) % 2**32 - 2**31
        return f"/proc/{self.thread}/cwd" if number == _HERE else f"/proc/{self.thread}/fd/{number}"

    def text(self, name: Name) -> str:
        """Empty where the call means the descriptor itself."""
        address = self.arguments[name.path]
        return os.fsdecode(self.read(address, 4096).partition(b"\0")[0]) if address else ""

    def follows(self, name: Name) -> bool:
        if self.number in OPENS:
            exclusive = os.O_CREAT | os.O_EXCL
            return not self.open_flags & os.O_NOFOLLOW and self.open_flags & exclusive != exclusive
        return name.follows and (name.flags is None or not self.arguments[name.flags] & _DO_NOT_FOLLOW)

    @property
    def open_flags(self) -> int:
        return WRITING if self.number == CREAT else self.arguments[OPENS[self.number].path + 1]

    @property
    def removes_a_folder(self) -> bool:
        return self.number == RMDIR or (self.number == UNLINKAT and bool(self.arguments[2] & _REMOVE_FOLDER))

    def address(self) -> bytes:
        """The socket address of a bind, connect or send. Empty if it has none."""
        if self.number == SENDMSG:
            start, size = struct.unpack("QI", self.read(self.arguments[1], 12))
        else:
            start, size = self.arguments[4:6] if self.number == SENDTO else self.arguments[1:3]
        return self.read(start, size & 0xFF) if start else b""


def socket_path(address: bytes) -> str:
    """Empty unless the address is that of a file."""
    is_unix = address[:2] == struct.pack("H", socket.AF_UNIX)
    return os.fsdecode(address[2:].partition(b"\0")[0]) if is_unix else ""
