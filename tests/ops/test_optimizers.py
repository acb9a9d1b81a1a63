"""The list and fused ops, through the optimizers and the GradScaler that call them."""

import math

import pytest
import torch
from torch import optim

from tests.support import assert_matches_cpu


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in [(3, 2), ()]]


def train(make_optimizer, *start):
    parameters = [x.clone().requires_grad_() for x in start]
    optimizer = make_optimizer(parameters)
    for step in range(3):
        for parameter, grad in zip(parameters, tensors(step + 1), strict=True):
            parameter.grad = grad.to(parameter.device)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
    return [x.detach() for x in parameters]


def test_adafactor_steps():
    assert_matches_cpu(lambda *start: train(optim.Adafactor, *start), *tensors(0))


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(
    "kind, options",
    [
        (optim.AdamW, {}),
        (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
    ],
)
def test_optimizer_steps(kind, options, form):
    assert_matches_cpu(lambda *xs: train(lambda ps: kind(ps, lr=0.1, **options, **{form: True}), *xs), *tensors(0))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_an_overflow_and_grows_again(fused):
    def run(start):
        x = start.clone().requires_grad_()
        optimizer = optim.Adam([x], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(x.device.type, init_scale=8.0, growth_interval=2)
        scales = []
        for factor in [1.0, math.inf, 2.0, 3.0]:
            optimizer.zero_grad()
            scaler.scale((x * x * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [8, 4, 4, 8]
        return x.detach()

    assert_matches_cpu(run, tensors(0)[0])


def test_a_list_op_shares_equal_numbers_only():
    def run(*xs):
        return torch._foreach_mul(xs, [2, 2, 3, 2.0])

    assert_matches_cpu(run, torch.ones(2), torch.ones(2, dtype=torch.int32), torch.ones(2), torch.ones(2).bfloat16())
