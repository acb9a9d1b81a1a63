"""Forked children, and programs that never ask for the device."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.habits.scenario import ramp
from tests.support import run_python


def forked_loader(rows, **options):
    return DataLoader(rows, batch_size=2, num_workers=1, multiprocessing_context="fork", timeout=120, **options)


def test_workers_fork_while_work_is_pending():
    total = ramp("tpu", 2) * 0
    for batch in forked_loader(ramp("cpu", 4, 2)):
        total += batch.to("tpu").sum(0)
    assert total.tolist() == [16, 20]


@pytest.mark.parametrize(
    "use", [lambda held: torch.ones(1, device="tpu"), lambda held: held + 1, lambda held: held.cpu()]
)
def test_a_forked_child_is_told_why_it_cannot_use_the_device(use):
    held = ramp("tpu", 2)
    with pytest.raises(RuntimeError, match=r"forked .* 'spawn'"):
        list(forked_loader([0], collate_fn=lambda _: use(held)))
    assert held.tolist() == [1, 2]


@pytest.mark.parametrize("wrap", [torch.clone, torch.Tensor.untyped_storage, lambda x: {"w": torch.nn.Parameter(x)}])
def test_sending_a_tensor_to_another_process_names_the_remedy(wrap):
    receiver, sender = torch.multiprocessing.Pipe()
    with receiver, sender:
        with pytest.raises(RuntimeError, match=r"on tpu:0 cannot be sent .* Send `tensor.cpu\(\)`"):
            sender.send(wrap(ramp("tpu", 2)))
        sender.send(ramp("tpu", 2).cpu())
        received = receiver.recv()
    assert received.tolist() == [1, 2] and received.is_shared()


def test_a_cpu_program_is_left_alone_until_it_asks_for_the_device():
    run_python(
        """
        import multiprocessing, torch

        def slope(device):
            x = torch.ones(2).to(device).requires_grad_()
            (x * 3).backward(torch.ones(2).to(device))
            assert x.grad.tolist() == [3, 3]

        def in_child(device):
            child = multiprocessing.get_context("fork").Process(target=slope, args=(device,))
            child.start()
            child.join()
            assert child.exitcode == 0

        torch.manual_seed(1)
        slope("cpu")
        batches = list(torch.utils.data.DataLoader(torch.ones(2, 2), pin_memory=True))
        torch.accelerator.synchronize()
        assert batches[0].is_pinned() and torch.tpu.memory_allocated() == 0 and not torch.tpu.is_initialized()
        in_child("cpu")
        in_child("tpu")
        slope("tpu")
        in_child("cpu")
        """,
        TORCH_TPU_PLATFORM="cpu",
    )
