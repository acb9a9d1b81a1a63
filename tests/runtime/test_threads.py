"""Threads do not disturb each other. tests/core/runtime_test.cc holds a compile while another thread works."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.support import counted, run_python


def in_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_a_read_does_not_cut_another_threads_step():
    weight, metric = torch.eye(2).to("tpu"), torch.tensor([3.0]).to("tpu")

    def step(read_at):
        y = weight
        for layer in range(6):
            y = (y @ weight).tanh()
            if layer == read_at:
                assert in_thread(lambda: metric.neg().item()) == -3
        return y.tolist()

    expected = step(5)
    with counted() as counts:
        assert all(step(read_at) == expected for read_at in range(5))
    assert (counts["programs"], counts["executions"]) == (0, 10)


def test_synchronize_runs_the_work_of_a_thread_that_has_ended():
    result = in_thread(lambda: torch.ones(2).to("tpu") * 3)
    with counted() as counts:
        assert result.tolist() == [3, 3]
    assert counts["executions"] == 0


@pytest.mark.parametrize("shares_a_total", [False, True], ids=["results of their own", "one total"])
def test_short_threads_that_read_nothing_do_not_keep_every_batch(shares_a_total):
    total, results = torch.zeros(()).to("tpu"), []

    def serve():
        result = torch.ones(128, 128).to("tpu").sum()
        total.add_(result) if shares_a_total else results.append(result)

    torch.tpu.synchronize()
    before = torch.tpu.memory_reserved()
    for _ in range(100):
        in_thread(serve)
    assert torch.tpu.memory_reserved() - before < 20 * 128 * 128 * 4
    assert total.item() + sum(result.item() for result in results) == 100 * 128 * 128


def test_it_raises_what_such_a_thread_has_left():
    in_thread(lambda: torch.ones(2).to("tpu")[torch.tensor([7.0]).to("tpu").long()])
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    torch.tpu.synchronize()


def test_threads_that_share_tensors_get_what_each_would_alone():
    shared = nn.Linear(8, 8).to("tpu").requires_grad_(False)
    batches = [torch.randn(length, 8) for length in (3, 4, 5, 9, 3, 70, 5, 66)]
    on_device = [batch.to("tpu") for batch in batches]
    together = threading.Barrier(3)

    def train(device, model, data, wait):
        weight = torch.ones(8, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.5)
        wait()
        for number, x in enumerate(data * 3):
            (model(x) * weight).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if number % 7 == 0 and device == "tpu":
                torch.tpu.synchronize()
        return weight.detach().cpu()

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda _: train("tpu", shared, on_device, together.wait), range(3)))
    torch.testing.assert_close(results, [train("cpu", shared.cpu(), batches, lambda: None)] * 3)


def test_a_wait_for_the_device_stops_nobody_and_ends_with_ctrl_c():
    """The loop on the device would take hours."""
    child = run_python(
        """
        import os, signal, threading, time, torch
        from torch._higher_order_ops import while_loop

        def spin(turn):
            return while_loop(lambda turn: turn < 2**60, lambda turn: (turn + 1,), (turn,))[0]

        def meanwhile():
            while torch.tpu.stats()["executions"] == 0:
                time.sleep(0.01)
            time.sleep(0.2)
            torch.ones(2).to("tpu").neg()
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            print("recorded and forked", flush=True)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        # So large that the CPU plugin does not run the program on the thread that launches it.
        ballast = torch.ones(10_000).to("tpu") * 2
        result = torch.compile(spin, backend="tpu", fullgraph=True)(torch.tensor(0).to("tpu"))
        threading.Thread(target=meanwhile).start()
        result.item()
        """,
        check=False,
    )
    assert child.stdout == "recorded and forked\n"
    assert child.stderr.endswith("KeyboardInterrupt\n")
