"""What a dry run was refused. The process that refuses writes it, and the confined process reads it."""

import contextlib
import errno
import os
import socket
import subprocess
from collections.abc import Iterator

# How a call fails where it is the overlay or the missing network that refuses, which no journal hears of.
_NO_FILE = (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EBUSY)
_NO_SERVER = (errno.ENETUNREACH, errno.ECONNREFUSED)
# Whom a user namespace shows as the owner of what is not the user's.
_NOBODY = 65534


class UnconfinedError(RuntimeError):
    """This system offers no way to protect the user's files."""


class Journal:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("refusals") if descriptor is None else descriptor

    def note(self, refusal: str) -> None:
        """`refusal` ends the sentence "the dry run refused to"."""
        os.write(self.descriptor, os.fsencode(refusal) + b"\0")

    def refusals(self) -> list[str]:
        noted = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        return [one.decode(errors="backslashreplace") for one in noted.split(b"\0")[:-1]]

    def cause_of(self, error: BaseException) -> str | None:
        """The refusal that led to the error, or None if the error looks like the script's own."""
        chain, refusals = list(_chain(error)), self.refusals()
        if refusals and any(_may_report(one, refusals[-1]) for one in chain):
            return refusals[-1]
        for one in chain:
            number, path = (one.errno, one.filename2 or one.filename) if isinstance(one, OSError) else (None, None)
            if isinstance(one, socket.gaierror) or number in _NO_SERVER:
                return "connect to a server"
            if (
                number in _NO_FILE
                or os.strerror(errno.EROFS) in str(one)
                or (number == errno.EACCES and _is_foreign(path))
            ):
                return f"change {path or 'a file'}"
        return None

    def close(self) -> None:
        os.close(self.descriptor)


def notes_of(refusals: list[str]) -> list[str]:
    """For the report of a run that survived them."""
    return [f"The dry run refused to {refusal}, and the script went on." for refusal in refusals[:1]]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_foreign(path: str | None) -> bool:
    with contextlib.suppress(OSError, TypeError):
        return path is not None and _NOBODY in (os.stat(path).st_uid, os.stat(path).st_gid)
    return False


def _may_report(error: BaseException, refusal: str) -> bool:
    """Libraries report a failed write or request with a class of their own, or as text that names the file."""
    if isinstance(error, FileNotFoundError):
        return refusal.startswith("change ") and os.path.basename(refusal) in str(error)
    if isinstance(error, OSError | subprocess.SubprocessError):
        return True
    is_a_librarys = type(error).__module__.partition(".")[0] not in ("builtins", "torch", "__main__")
    return is_a_librarys or os.strerror(errno.EROFS) in str(error) or os.path.basename(refusal) in str(error)
