"""Adafactor's step is one launch, and follows PyTorch's own."""

import pytest
import torch

from tests.support import counted


def trained(device, dtype, options):
    torch.manual_seed(0)
    weights = [torch.randn(sizes).to(device, dtype).requires_grad_() for sizes in [(5,), (4, 6), (2, 3, 4)]]
    weights.append(torch.zeros(3, dtype=dtype).to(device).requires_grad_())
    optimizer = torch.optim.Adafactor(weights, **options)
    for scale in (1, 30, 0.01, 5):
        for weight in weights:
            weight.grad = (torch.randn(weight.shape) * scale).to(device, dtype)
        optimizer.step()
        weights[0].sum().item()
    return weights, list(optimizer.state.values())


OPTIONS = pytest.mark.parametrize("options", [{}, {"lr": 0.8, "weight_decay": 0.1, "d": 1.5, "maximize": True}])


@OPTIONS
@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_is_one_launch_and_gives_the_cpus_weights_and_state(options, foreach):
    with counted() as counts:
        actual = trained("tpu", torch.float32, options | {"foreach": foreach})
    assert counts["executions"] == 4
    torch.testing.assert_close(actual, trained("cpu", torch.float32, options), check_device=False)


@OPTIONS
def test_in_bfloat16_it_is_as_near_to_float64_as_the_cpu_is(options):
    def weights(device, dtype):
        found, _ = trained(device, dtype, options | {"eps": (2**-7, 1e-3)})
        return torch.cat([weight.detach().cpu().double().flatten() for weight in found])

    exact = weights("cpu", torch.float64)
    assert (weights("tpu", torch.bfloat16) - exact).norm() < 1.1 * (weights("cpu", torch.bfloat16) - exact).norm()
