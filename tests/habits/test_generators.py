"""Seeds, generators and their state."""

import copy
import pickle

import pytest
import torch

from tests.support import run_python


def draw(generator=None):
    return torch.rand(4, device="tpu", generator=generator).tolist()


def test_seeds_and_states_replay_draws():
    torch.manual_seed(5)
    first, state, second = draw(), torch.tpu.get_rng_state(), draw()
    assert first != second
    torch.tpu.set_rng_state(state.to("tpu"))
    assert draw() == second
    torch.tpu.manual_seed(5)
    assert (draw(), torch.tpu.initial_seed()) == (first, 5)
    torch.manual_seed(5 + 2**32)
    assert draw() != first


def test_a_draw_is_fixed_when_it_is_recorded():
    expected = [draw(), draw()]
    torch.manual_seed(0)
    first, second = torch.rand(4, device="tpu"), torch.rand(4, device="tpu")
    torch.manual_seed(1)
    assert [second.tolist(), first.tolist()] == expected[::-1]


def test_the_host_and_the_device_draw_apart():
    host_state = torch.get_rng_state()
    draw()
    assert torch.equal(torch.get_rng_state(), host_state)


def test_fork_rng_restores_the_device():
    with torch.random.fork_rng(devices=[0], device_type="tpu"):
        inside = draw()
    assert draw() == inside


@pytest.mark.parametrize(
    "duplicate", [torch.Generator.clone_state, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))]
)
def test_a_private_generator_can_be_copied(duplicate):
    default_state, generator = torch.tpu.get_rng_state(), torch.Generator("tpu").manual_seed(-3)
    draw(generator)
    twin = duplicate(generator)
    assert draw(generator) == draw(twin)
    assert torch.equal(torch.tpu.get_rng_state(), default_state)


def test_foreign_generators_and_states_are_refused():
    with pytest.raises(RuntimeError, match="device type for generator"):
        draw(torch.Generator())
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.tpu.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="tpu:99"):
        torch.tpu.get_rng_state(99)


def test_a_rank_seeds_and_saves_its_device_by_its_local_rank():
    run_python(
        """
        import torch

        def draw():
            return torch.rand(4, device="tpu:1").tolist()

        torch.tpu.set_device(1)
        torch.tpu.manual_seed(5)
        early, all_early = torch.tpu.get_rng_state(), torch.tpu.get_rng_state_all()
        with torch.random.fork_rng(device_type="tpu", devices=range(torch.tpu.device_count())):
            first = draw()
        assert first == torch.rand(4, device="tpu", generator=torch.Generator("tpu").manual_seed(5)).tolist()
        with torch.random.fork_rng(devices=[1], device_type="tpu"):
            assert draw() == first
        assert [draw() == first for _ in range(2)] == [True, False]
        for name in ("tpu:0", "tpu:1"):
            torch.tpu.set_rng_state(early, name)
            assert draw() == first
        # Only a list's first state has ever been the rank's.
        torch.tpu.set_rng_state_all([all_early[0], *[torch.zeros_like(early)] * 2])
        assert draw() == first
        """,
        LOCAL_RANK="1",
        LOCAL_WORLD_SIZE="3",
        TORCH_TPU_PLATFORM="cpu",
    )
