"""What a process can do while it waits for the compiler."""

import os
import pty

from tests.cache.processes import LONG_WORK, entries

# Another thread can do this only if the GIL is free.
INTERRUPT_THE_COMPILE = """
    import glob, os, signal, threading, time

    def interrupt():
        while not glob.glob(os.environ["TORCH_TPU_CACHE_DIR"] + "/*.part"):
            time.sleep(0.005)
        threading.Thread(target=garbage.clear).start()
        os.kill(os.getpid(), signal.SIGINT)

    garbage = [torch.ones(1).to("tpu")]
    threading.Thread(target=interrupt).start()
"""


def test_ctrl_c_ends_the_wait_and_loses_nothing(processes, folder):
    afterwards = """
        try:
            total.item()
        except KeyboardInterrupt:
            assert torch.tpu.stats()["compilations"] == 0
        del total
        try:
            bad.cpu()
        except IndexError:
            print((x + 1).sum().item())
        raise SystemExit(7)
    """
    bad_index = "bad = x[torch.tensor([9.0]).to('tpu').long()]"
    process = processes.start(LONG_WORK, bad_index, INTERRUPT_THE_COMPILE, afterwards, TORCH_TPU_CACHE_DIR=folder)
    status, out, err = process.wait()
    assert (status, out) == (7, "9600.0\n"), err


def test_a_handler_of_the_programs_own_lets_the_compile_finish(processes, folder):
    handled = """
        import signal
        signal.signal(signal.SIGINT, lambda *_: print("handled", x.numel()))
    """
    work = LONG_WORK.replace("range(100)", "range(8)")
    process = processes.start(work, handled, INTERRUPT_THE_COMPILE, "total.item()", TORCH_TPU_CACHE_DIR=folder)
    assert process.wait()[:2] == (0, "handled 4800\n")
    assert entries(folder)


def test_a_terminal_shows_the_compile(processes, folder):
    screen, terminal = pty.openpty()
    attach = f"import os; os.dup2(os.open({os.ttyname(terminal)!r}, os.O_WRONLY | os.O_NOCTTY), 2)"
    process = processes.start(attach, LONG_WORK, "total.item(); os.write(2, b'$')", TORCH_TPU_CACHE_DIR=folder)
    shown = b""
    while not shown.endswith((b" s ", b"$")):
        shown += os.read(screen, 1)
    process.kill()
    os.close(screen)
    os.close(terminal)
    assert b"\rtorch-systolic: compiling a program of " in shown
