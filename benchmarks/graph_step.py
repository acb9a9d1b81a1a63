"""A workload's whole training step as one torch.compile graph, written as jax_step.py writes it for `jax.jit`."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import workloads


def graph_step(task: workloads.Task) -> Callable[[], float]:
    model = task.model.to("tpu").train()
    batch = [tensor.to("tpu") for tensor in task.batch]
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    firsts, seconds = ({name: torch.zeros_like(weight) for name, weight in weights.items()} for _ in workloads.BETAS)
    count = torch.zeros((), device="tpu")
    rate, (first_beta, second_beta) = workloads.LEARNING_RATE, workloads.BETAS

    def loss_of(weights: dict[str, Tensor]) -> Tensor:
        return task.loss(lambda *args, **kwargs: torch.func.functional_call(model, weights, args, kwargs), *batch)

    @torch.compile(backend="tpu", fullgraph=True)
    def step() -> Tensor:
        gradients, loss = torch.func.grad_and_value(loss_of)(weights)
        count.add_(1)
        for name, gradient in gradients.items():
            firsts[name].lerp_(gradient, 1 - first_beta)
            seconds[name].lerp_(gradient * gradient, 1 - second_beta)
            spread = (seconds[name] / (1 - second_beta**count)).sqrt() + workloads.EPSILON
            direction = firsts[name] / (1 - first_beta**count) / spread
            weights[name].mul_(1 - rate * workloads.WEIGHT_DECAY).sub_(rate * direction)
        return loss

    return lambda: float(step().item())
