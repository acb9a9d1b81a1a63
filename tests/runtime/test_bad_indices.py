"""A bad index costs one batch. The host finds those that it sent, and the device those that it computed."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import counted, run_python


def sent(*indices):
    return torch.tensor(indices).to("tpu")


def computed(*indices):
    return torch.tensor(indices, dtype=torch.float32).to("tpu").long()


def in_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@pytest.fixture
def table():
    yield torch.arange(5.0).to("tpu")
    with contextlib.suppress(IndexError):
        torch.tpu.synchronize()


WAYS = {
    "as it is": lambda ids: ids,
    "a view": lambda ids: ids.view(2, 2).t()[1],
    "int32": lambda ids: ids.int(),
    "shifted": lambda ids: F.pad(ids, (0, 1))[1:].contiguous(),
    "joined": lambda ids: torch.cat([ids.new_zeros(1), ids.flip(0)]),
    "masked": lambda ids: ids.masked_fill(ids == 1, 0) + 0,
    "used before": lambda ids: (ids.float().sum().item(), ids)[1],
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_one_from_the_host_raises_at_its_own_line(table, way):
    ids = way(sent(0, 1, 2, 99))
    with counted() if way is WAYS["as it is"] else contextlib.nullcontext({"executions": 0}) as counts:
        for op in (
            lambda: table[ids],
            lambda: F.embedding(ids, table[:, None]),
            lambda: table.index_fill_(0, ids.long(), 7),
        ):
            with pytest.raises(IndexError, match="99 is out of bounds"):
                op()
    assert counts["executions"] == 0
    assert table.tolist() == [0, 1, 2, 3, 4]


def test_so_does_a_bad_target_beside_ignored_ones():
    scores = torch.randn(3, 5).to("tpu")
    assert F.cross_entropy(scores, sent(-100, 4, 0)).isfinite()
    with pytest.raises(IndexError, match="Target 5 is out of bounds"):
        F.cross_entropy(scores, sent(-100, 5, 0))


def test_so_does_one_in_a_compiled_graph(table):
    look_up = torch.compile(lambda ids: table[ids[1:]] * 2, backend="tpu", fullgraph=True)
    assert look_up(sent(99, 1, 2)).tolist() == [2, 4]
    with pytest.raises(IndexError, match="99 is out of bounds"):
        look_up(sent(0, 1, 99))
    late = look_up(computed(0, 1, 99))
    for _ in range(2):
        with pytest.raises(IndexError, match="99 is out of bounds"):
            late.tolist()


def test_a_computed_one_raises_at_every_read_of_what_it_spoiled(table):
    spoiled, sound = table[computed(7)], table[computed(2)]
    for read in (
        spoiled.tolist,
        (spoiled * 2).tolist,
        lambda: (spoiled + 1).tolist(),
        lambda: in_thread(spoiled.tolist),
    ):
        with pytest.raises(IndexError, match="7 is out of bounds"):
            read()
    assert sound.tolist() == in_thread(sound.tolist) == [2]


def test_it_raises_once_in_its_own_thread_even_if_nothing_uses_the_result(table):
    table[computed(7)]
    assert in_thread(table.tolist) == [0, 1, 2, 3, 4]
    with pytest.raises(IndexError):
        table.tolist()
    assert table.tolist() == [0, 1, 2, 3, 4]


def test_another_thread_that_computes_the_value_runs_its_check(table):
    spoiled = table[computed(7)].view(1, 1) + 1
    with pytest.raises(IndexError):
        in_thread(spoiled.tolist)
    with pytest.raises(IndexError):
        table.tolist()


def test_it_outlives_a_launch_that_is_refused(table):
    spoiled = table[computed(7)]
    large = [table[i].expand(torch.tpu.mem_get_info()[1] // 8).sin() for i in range(3)]
    with pytest.raises(torch.OutOfMemoryError):
        torch.tpu.synchronize()
    del large
    with pytest.raises(IndexError):
        spoiled.tolist()


@pytest.fixture
def trainer(table):
    model = nn.Embedding(10, 4).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())

    def step(token):
        optimizer.zero_grad()
        model(computed(token)).square().sum().backward()
        optimizer.step()

    return model, step


def test_a_loop_that_reads_nothing_hears_of_it_soon_and_once(trainer):
    model, step = trainer
    failures = []
    for number in range(30):
        try:
            step(99 if number == 3 else 1)
        except IndexError:
            failures.append(number)
    assert len(failures) == 1
    assert failures[0] < 15
    assert model.weight.cpu().isfinite().all()


@pytest.mark.parametrize("is_in_thread", [False, True], ids=["here", "in a thread"])
@pytest.mark.parametrize(
    ("save", "load"),
    [
        (torch.save, torch.load),
        (functools.partial(torch.save, _use_new_zipfile_serialization=False), torch.load),
        (save_file, load_file),
    ],
    ids=["zip", "legacy", "safetensors"],
)
def test_a_save_raises_before_it_opens_its_file(trainer, tmp_path, save, load, is_in_thread):
    (model, step), path = trainer, tmp_path / "latest"
    save(model.state_dict(), path)
    before = path.read_bytes()
    step(99)
    with pytest.raises(IndexError):
        (in_thread if is_in_thread else lambda call: call())(lambda: save(model.state_dict(), path))
    assert path.read_bytes() == before
    assert load(path)["weight"].shape == (10, 4)


def test_it_follows_its_value_to_another_device_and_fails_a_program_that_never_looks():
    code = """
        import pytest, torch
        table, index = torch.ones(3).to("tpu"), torch.tensor([7.0]).to("tpu")
        with pytest.raises(IndexError):
            (table[index.long()].to("tpu:1") + 1).tolist()
        table[(index + 1).long()]
        print("done")
    """
    child = run_python(code, check=False, TORCH_TPU_CPU_DEVICES="2")
    assert (child.returncode, child.stdout) == (1, "done\n")
    assert "index 8 is out of bounds" in child.stderr
