"""Stops threads at each system call with ptrace, and has a judge fail or rewrite the calls.

Landlock and seccomp cannot be lifted again, and tell nobody what they refused. A tracer can let go, and knows.
"""

import contextlib
import ctypes
import errno
import os
import platform
import signal
import struct
from collections.abc import Callable, Collection, Mapping

from torch_systolic._sandbox import linux
from torch_systolic._sandbox.calls import PRETEND, Call, Verdict

_SET_REGISTER, _DETACH, _TO_NEXT_CALL = 6, 17, 24
_SEIZE, _INTERRUPT, _LISTEN, _GET_CALL = 0x4206, 0x4207, 0x4208, 0x420E
# Mark the stops at system calls, and follow fork, vfork, clone and exec.
_OPTIONS = 0x1F
_KILL_WITH_TRACER = 1 << 20
_AT_A_CALL, _EXEC_EVENT, _STOP_EVENT, _ENTERING = signal.SIGTRAP | 0x80, 4, 128, 1
# Offsets among the registers of x86-64.
_NUMBER_REGISTER, _RESULT_REGISTER, _ARGUMENT_REGISTERS = 120, 80, (112, 104, 96, 56, 72, 64)
# What a function may use below the stack pointer.
_RED_ZONE = 128
_CALL = struct.Struct("B15xQQ6Q")


class Tracer:
    """Use it from one thread."""

    def __init__(self, process: int, judge: Callable[[Call], Verdict], *, kills_if_killed: bool = False) -> None:
        """Raises OSError if the process cannot be traced."""
        if platform.machine() != "x86_64":
            raise OSError(errno.ENOSYS, f"system calls are known for x86-64, and this is {platform.machine()}")
        self._process, self._judge = process, judge
        self._threads: set[int] = set()
        self._leaving: set[int] = set()
        # By thread, the arguments that its present call was made with, where they were replaced.
        self._replaced: dict[int, dict[int, int]] = {}
        self._call = ctypes.create_string_buffer(_CALL.size)
        self._ptrace = ctypes.CDLL(None).ptrace
        self._ptrace.argtypes = [ctypes.c_long] * 4
        options = _OPTIONS | _KILL_WITH_TRACER * kills_if_killed
        linux.call("ptrace", _SEIZE, process, 0, options)
        linux.call("ptrace", _INTERRUPT, process, 0, 0)
        os.waitid(os.P_PID, process, os.WSTOPPED | os.WNOWAIT | linux.WAIT_FOR_ALL)
        # It came with Linux 5.3.
        linux.call("ptrace", _GET_CALL, process, _CALL.size, self._call)
        self._threads.add(process)
        tried = {process}
        while others := _threads_of(process) - tried:
            tried |= others
            for thread in others:
                # It has ended, or is traced already.
                if self._ptrace(_SEIZE, thread, 0, options) == 0:
                    self._ptrace(_INTERRUPT, thread, 0, 0)
                    self._threads.add(thread)

    @property
    def is_letting_go(self) -> bool:
        return bool(self._leaving)

    @property
    def is_tracing(self) -> bool:
        return bool(self._threads)

    def let_go(self, kept: Collection[int]) -> None:
        """Of the process's threads but those in `kept`, as `step` meets them. Other processes stay traced."""
        self._leaving = (self._threads & _threads_of(self._process)) - set(kept)
        for thread in self._leaving:
            self._ptrace(_INTERRUPT, thread, 0, 0)

    def step(self) -> int | None:
        """Handles the next stop. Returns the wait status of the process if it has ended."""
        thread, status = os.waitpid(-1, linux.WAIT_FOR_ALL | linux.WAIT_FOR_OWN)
        if not os.WIFSTOPPED(status):
            self._threads.discard(thread)
            self._leaving.discard(thread)
            self._replaced.pop(thread, None)
            return status if thread == self._process else None
        cause, event = os.WSTOPSIG(status), status >> 16
        passed_on = 0 if cause == _AT_A_CALL or event else cause
        is_new = thread not in self._threads
        self._threads.add(thread)
        if event == _EXEC_EVENT:
            self._replaced.pop(thread, None)
        if cause == _AT_A_CALL and thread not in self._leaving:
            self._judge_call(thread)
        if thread in self._leaving or (is_new and self._leaving and thread in _threads_of(self._process)):
            self._ptrace(_DETACH, thread, 0, passed_on)
            self._threads.discard(thread)
            self._leaving.discard(thread)
        elif event == _STOP_EVENT and cause != signal.SIGTRAP:
            # Ctrl-Z stopped it.
            self._ptrace(_LISTEN, thread, 0, 0)
        else:
            self._ptrace(_TO_NEXT_CALL, thread, 0, passed_on)
        return None

    def _judge_call(self, thread: int) -> None:
        if self._ptrace(_GET_CALL, thread, _CALL.size, ctypes.addressof(self._call)) <= 0:
            return
        stage, stack, number, *arguments = _CALL.unpack(self._call)
        if stage != _ENTERING:
            # The caller counts on its registers.
            for position, value in self._replaced.pop(thread, {}).items():
                self._ptrace(_SET_REGISTER, thread, _ARGUMENT_REGISTERS[position], value)
            return
        try:
            if not isinstance(verdict := self._judge(Call(thread, number, arguments)), int):
                self._replaced[thread] = {position: arguments[position] for position in verdict}
                self._replace(thread, stack - _RED_ZONE, verdict)
                return
        except (OSError, OverflowError, ValueError, struct.error) as error:
            # A call that cannot be judged is not made.
            is_a_descriptor = str(getattr(error, "filename", "")).startswith(f"/proc/{thread}/fd/")
            verdict = errno.EBADF if is_a_descriptor else getattr(error, "errno", None) or errno.EFAULT
        if verdict:
            self._ptrace(_SET_REGISTER, thread, _NUMBER_REGISTER, -1)
            self._ptrace(_SET_REGISTER, thread, _RESULT_REGISTER, 0 if verdict == PRETEND else -verdict)

    def _replace(self, thread: int, free_end: int, arguments: Mapping[int, bytes | int]) -> None:
        with open(f"/proc/{thread}/mem", "r+b", buffering=0) as memory:
            for position, value in arguments.items():
                if isinstance(value, bytes):
                    free_end -= len(value) + 1
                    os.pwrite(memory.fileno(), value + b"\0", free_end)
                register = free_end if isinstance(value, bytes) else value
                self._ptrace(_SET_REGISTER, thread, _ARGUMENT_REGISTERS[position], register)


def _threads_of(process: int) -> set[int]:
    with contextlib.suppress(OSError):
        return set(map(int, os.listdir(f"/proc/{process}/task")))
    return set()
