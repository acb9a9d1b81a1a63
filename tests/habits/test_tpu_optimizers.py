"""torch.tpu.optimizers against torch.optim on the CPU."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import counted

optimizers = torch.tpu.optimizers
SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}


def twins():
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))
    return copy.deepcopy(model).to("tpu"), model


def cpu_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: optimizers.Sgd(0.1), lambda weights: torch.optim.SGD(weights, 0.1)),
        (lambda: optimizers.Sgd(**SGD), lambda weights: torch.optim.SGD(weights, **SGD)),
        (
            lambda: optimizers.AdamW(0.1, beta1=0.8),
            lambda weights: torch.optim.AdamW(weights, 0.1, betas=(0.8, 0.999)),
        ),
    ],
)
def test_a_step_is_one_program_that_trains_as_the_cpu_does(ours, theirs):
    model, reference = twins()
    optimizer, expected = ours(), theirs(reference.parameters())
    trainer = optimizers.SingleTraceTrainer(model, optimizer)
    x, y = torch.randn(5, 4), torch.randn(5, 2)
    step = trainer.make_compiled_train_step(x, y)
    for number in range(5):
        optimizer.defaults["lr"] = expected.param_groups[0]["lr"] = 0.1 / (number + 1)
        with counted() as counts:
            loss = step(x.to("tpu"), y.to("tpu")).cpu()
        torch.testing.assert_close(loss, cpu_step(reference, expected, x, y))
    assert (counts["executions"], counts["programs"], counts["host_reads"], counts["fallbacks"]) == (1, 0, 1, {})
    torch.testing.assert_close(trainer.params, reference.state_dict(), check_device=False)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)


def test_bfloat16_moments_are_rounded_only_when_they_are_stored():
    weight = torch.randn(3, 4)
    optimizer, expected = optimizers.AdamW(lr=0.1, use_bfloat16_moments=True), torch.optim.AdamW([weight], lr=0.1)
    group = optimizer.init_param_group({"w": weight.to("tpu"), "idle": torch.ones(1).to("tpu")})
    for _ in range(3):
        weight.grad = torch.randn(3, 4)
        assert optimizer(group, {"w": weight.grad.to("tpu")}) is group
        expected.step()
        for key, stored in [("exp_avg", group.opt_state_m["w"]), ("exp_avg_sq", group.opt_state_v["w"])]:
            moment = expected.state[weight][key]
            torch.testing.assert_close(stored.cpu(), moment.bfloat16())
            moment.copy_(stored)
    torch.testing.assert_close(group.params["w"].cpu(), weight)
    assert (group.opt_steps["w"], group.opt_steps["idle"], group.params["idle"].item()) == (3, 0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("make", "moments", "settled", "tolerance"),
    [
        (optimizers.AdamW, "opt_state_v", 1, 1e-4),
        (lambda: optimizers.AdamW(use_bfloat16_moments=True), "opt_state_v", 1, 0.03),
        (lambda: optimizers.Sgd(0, momentum=0.999), "opt_state_m", 1000, 1e-4),
        (lambda: optimizers.Muon(0, momentum=0.999, ns_steps=1, use_bfloat16_moments=True), "opt_state_m", 1, 0.03),
    ],
)
def test_a_moment_that_decays_slowly_keeps_growing(make, moments, settled, tolerance, dtype):
    """From half of its value a step changes it by 0.1%, which rounding to the nearest bfloat16 would lose."""
    rule, ones = make(), torch.ones(2, 2, dtype=dtype).to("tpu")
    group = rule.init_param_group({"w": ones.clone()})
    group.opt_steps["w"] += 1
    moment = getattr(group, moments)["w"].fill_(settled / 2)
    for _ in range(100):
        rule.step(group, {"w": ones})
        torch.tpu.synchronize()
    assert moment[0, 0].item() == pytest.approx(settled * (1 - 0.999**100 / 2), rel=tolerance)


def test_a_group_that_was_saved_with_bfloat16_moments_resumes_with_wide_ones():
    """The file is `torch.save(group)` from commit fa92602, after three steps of `AdamW(0.1)` with this gradient."""
    with torch.serialization.safe_globals([optimizers.ParamGroup]):
        group = torch.load(Path(__file__).parents[1] / "stored/adamw_group.pt")
    weight, grad = group.params["w"].cpu(), torch.tensor([1.0, -0.3, 0.02])
    expected = torch.optim.AdamW([weight], 0.1)
    moments = {"exp_avg": group.opt_state_m["w"], "exp_avg_sq": group.opt_state_v["w"]}
    assert all(x.dtype == torch.bfloat16 and x.is_tpu for x in moments.values())
    expected.state[weight] = {"step": torch.tensor(3.0), **{key: x.cpu().float() for key, x in moments.items()}}
    for weight.grad in [grad] * 3:
        expected.step()
        optimizers.AdamW(0.1).step(group, {"w": grad.to("tpu")})
    torch.testing.assert_close(group.params["w"].cpu(), weight)
    torch.testing.assert_close(group.opt_state_v["w"].cpu(), expected.state[weight]["exp_avg_sq"])


def test_muon_takes_the_steps_of_torchs():
    """Its iteration runs in bfloat16, where fusing changes the rounding. So the rule is compared on the CPU."""
    weight, grads = torch.randn(4, 6), torch.randn(3, 4, 6)
    optimizer = optimizers.Muon(0.1, ns_steps=2)
    on_cpu, on_device = (optimizer.init_param_group({"w": weight.to(to, copy=True)}) for to in ("cpu", "tpu"))
    expected = torch.optim.Muon([weight], 0.1, ns_steps=2)
    for weight.grad in grads:
        expected.step()
        optimizer.step(on_cpu, {"w": weight.grad})
        optimizer.step(on_device, {"w": weight.grad.to("tpu")})
    assert on_cpu.params["w"].equal(weight)
    torch.testing.assert_close(on_device.opt_state_m["w"].cpu(), on_cpu.opt_state_m["w"])
    # Three updates of up to 0.1 each, right to bfloat16's usual 1.6%.
    torch.testing.assert_close(on_device.params["w"].cpu(), weight, rtol=0, atol=3 * 0.1 * 1.6e-2)


def test_a_saved_group_resumes_in_another_trainer():
    x = torch.randn(5, 4).to("tpu")
    first, second = (optimizers.SingleTraceTrainer(twins()[0], optimizers.Sgd(**SGD)) for _ in range(2))
    steps = [trainer.make_compiled_train_step(x) for trainer in (first, second)]
    steps[0](x)
    second.param_group = torch.utils._pytree.tree_map(torch.clone, first.param_group)
    for _ in range(2):
        assert steps[0](x).item() == steps[1](x).item()


class Scored(nn.Linear):
    def forward(self, x, scale=1):
        return {"logits": (y := super().forward(x)), "loss": y.sum() * scale}


@pytest.mark.parametrize(
    ("inputs_of", "loss_function", "scale"),
    [
        (lambda x: x, None, 1),
        (lambda x: (x, 2), None, 2),
        (lambda x: {"x": x, "scale": 3}, None, 3),
        (lambda x: x, lambda model, args, kwargs: model(*args, **kwargs)["logits"].sum() * 4, 4),
    ],
)
def test_without_an_optimizer_a_step_leaves_its_gradients(inputs_of, loss_function, scale):
    model, inputs = Scored(2, 1).to("tpu"), inputs_of(torch.tensor([1.0, 2.0]).to("tpu"))
    model.bias.requires_grad_(False)
    step = optimizers.SingleTraceTrainer(model, compute_loss_fn=loss_function).make_compiled_train_step(inputs)
    for _ in range(2):
        step(inputs)
    assert (model.weight.grad.tolist(), model.bias.grad) == ([[scale, 2 * scale]], None)


def test_bad_input_names_the_remedy():
    model, optimizer = twins()[0], optimizers.AdamW()
    with pytest.raises(ValueError, match="learning rate: -1"):
        optimizers.AdamW(lr=-1)
    with pytest.raises(ValueError, match=r"'0.weight', which the group lacks; use the names"):
        optimizer.step(optimizer.init_param_group(model), {"0.weight": model[0].weight})
    with pytest.raises(ValueError, match="both be named 'a_0_weight'; rename"):
        optimizer.init_param_group(nn.ModuleDict({"a": model, "a_0": nn.Linear(1, 1)}))
    with pytest.raises(TypeError, match=r"SGD is of torch.optim; pass one of torch.tpu.optimizers"):
        optimizers.SingleTraceTrainer(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="give targets both"):
        optimizers.SingleTraceTrainer(model).make_compiled_train_step(None)(None, torch.ones(1))
