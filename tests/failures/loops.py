"""A training loop that catches its failures, as a `Recipe` describes it."""

import contextlib
import dataclasses
import functools
import random
import resource
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torch.utils._pytree import tree_map_only

WIDTH = 4
# One matrix of so many rows and columns takes 3.4 GiB.
TOO_MANY_ROWS = 30_000
FAILURES = (IndexError, RuntimeError)

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "adam": functools.partial(optim.Adam, lr=0.05, eps=1e-3),
    "adamw, one by one": functools.partial(optim.AdamW, lr=0.05, eps=1e-3, weight_decay=0.3, foreach=False),
    "fused adamw": functools.partial(optim.AdamW, lr=0.05, eps=1e-3, fused=True),
    "nadam": functools.partial(optim.NAdam, lr=0.05, eps=1e-3),
    "adagrad": functools.partial(optim.Adagrad, lr=0.1, lr_decay=0.2, eps=1e-3),
}
SCHEDULERS = {
    None: lambda optimizer: None,
    "exponential": lambda optimizer: schedules.ExponentialLR(optimizer, 0.7),
    "lambda": lambda optimizer: schedules.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "sequential": lambda optimizer: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, 0.2, total_iters=2), schedules.CosineAnnealingLR(optimizer, 6)], [2]
    ),
}
AVERAGES = (None, "in place", "assigned", "constraint", "module")
MISHAPS = ("memory", "refusal", "index", "probability", "assertion")
PLACES = ("forward", "loss", "backward", "evaluation")

_REFUSED = """func.func private @refused(%x: tensor<f32>) -> tensor<f32> {
  %y = stablehlo.custom_call @no_such_kernel(%x) : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}"""


@dataclasses.dataclass(frozen=True)
class Recipe:
    seed: int = 0
    optimizer: str = "sgd"
    scheduler: str | None = None
    has_scaler: bool = False
    accumulates: bool = False
    clips: bool = False
    keeps_gradients: bool = False
    average: str | None = None
    evaluates: bool = False
    reads: bool = True
    batches: int = 5
    # By batch: what goes wrong, and where.
    failures: tuple[tuple[int, str, str], ...] = ()


def random_recipe(seed):
    draw = random.Random(seed)
    reads = draw.random() < 0.75
    recipe = Recipe(
        seed,
        draw.choice(list(OPTIMIZERS)),
        draw.choice(list(SCHEDULERS)),
        # A scaler reads, and so do an evaluation and an AveragedModel.
        has_scaler=reads and draw.random() < 0.3,
        accumulates=draw.random() < 0.3,
        clips=draw.random() < 0.3,
        keeps_gradients=draw.random() < 0.2,
        average=draw.choice(AVERAGES if reads else AVERAGES[:-1]),
        evaluates=reads and draw.random() < 0.3,
        reads=reads,
        batches=draw.randint(4, 7),
    )
    places = PLACES if recipe.evaluates else PLACES[:-1]
    # With no read, nothing tells the code that ends a round of accumulation from the code that begins the next.
    batches = [i for i in range(recipe.batches) if reads or not (recipe.accumulates and i % 2)]
    failures = [(i, draw.choice(MISHAPS), draw.choice(places)) for i in draw.sample(batches, draw.randint(1, 2))]
    return dataclasses.replace(recipe, failures=tuple(sorted(failures)))


def limit_memory():
    """The process may take 2 GiB more, so that too many rows are refused and never really allocated."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2 * 2**30, resource.RLIM_INFINITY))


def _zero_after(mishap, x):
    """A zero that is computed from `x`, on the way to which the mishap happens."""
    zero = x.detach().mean() * 0
    if mishap == "index":
        return zero.expand(3)[(zero + 7).long().view(1)].sum()
    if mishap == "probability":
        return F.binary_cross_entropy(zero + torch.nan, zero)
    if mishap == "assertion":
        torch._assert_async(zero > 1)
        return zero
    if x.is_cpu:
        raise torch.OutOfMemoryError
    if mishap == "refusal":
        return torch.ops.systolic.linked_call("refused", _REFUSED, [zero], [zero])[0]
    rows = torch.arange(TOO_MANY_ROWS, device=x.device) + zero
    pairs = (rows[:, None] * rows).softmax(-1)
    return (pairs @ pairs).tanh().sum() * 0


class Loop:
    def __init__(self, recipe, device):
        torch.manual_seed(recipe.seed)
        self.recipe, self.device = recipe, device
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh(), nn.Linear(WIDTH, 1)).to(device)
        self.data = [torch.randn(3, WIDTH) for _ in range(recipe.batches)]
        self.optimizer = OPTIMIZERS[recipe.optimizer](self.model.parameters())
        self.scheduler = SCHEDULERS[recipe.scheduler](self.optimizer)
        self.scaler = torch.amp.GradScaler(device, init_scale=256, growth_interval=2, enabled=recipe.has_scaler)
        self.averages = {name: weight.detach().clone() for name, weight in self.model.named_parameters()}
        self.averaged = optim.swa_utils.AveragedModel(self.model) if recipe.average == "module" else None
        self.scores = []
        self.errors = 0
        self.has_begun = False

    def run(self):
        with warnings.catch_warnings():
            # A scheduler warns if the first batch was skipped.
            warnings.filterwarnings("ignore", "Detected call of")
            for batch in range(self.recipe.batches):
                mishaps = {place: mishap for i, mishap, place in self.recipe.failures if i == batch}
                self._attempt(batch, mishaps)
                if self.recipe.evaluates:
                    with self._counting_errors():
                        self._evaluate(batch, mishaps)
        for _ in self.recipe.failures if self.device != "cpu" and not self.recipe.reads else ():
            with self._counting_errors():
                torch.tpu.synchronize()
        return self._state()

    def _attempt(self, batch, mishaps):
        """With no read, an error may come as a later batch begins. That batch is then tried again."""
        while True:
            errors, self.has_begun = self.errors, False
            with self._counting_errors():
                self._train(batch, mishaps)
            if self.errors == errors or self.has_begun:
                return

    @contextlib.contextmanager
    def _counting_errors(self):
        try:
            yield
        except FAILURES:
            self.errors += 1

    def _train(self, batch, mishaps):
        recipe = self.recipe
        x = self.data[batch].to(self.device)
        hidden = self.model[0](x)
        self.has_begun = True
        if "forward" in mishaps:
            hidden = hidden + _zero_after(mishaps["forward"], x)
        y = self.model[1:](hidden)
        if "backward" in mishaps:
            y.register_hook(lambda slope: slope + _zero_after(mishaps["backward"], slope))
        loss = F.binary_cross_entropy(y.sigmoid(), torch.ones_like(y))
        if "loss" in mishaps:
            loss = loss * (1 + _zero_after(mishaps["loss"], y))
        self.scaler.scale(loss).backward()
        if not recipe.accumulates or batch % 2:
            self._update()
        if recipe.reads and (not recipe.evaluates or mishaps.keys() - {"evaluation"}):
            loss.item()

    def _update(self):
        if self.recipe.clips:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self.recipe.keeps_gradients)
        if self.scheduler:
            self.scheduler.step()
        if self.averaged:
            self.averaged.update_parameters(self.model)
        for name, weight in self.model.named_parameters():
            if self.recipe.average == "in place":
                self.averages[name].lerp_(weight.detach(), 0.3)
            elif self.recipe.average == "assigned":
                self.averages[name] = 0.7 * self.averages[name] + 0.3 * weight.detach()
            elif self.recipe.average == "constraint":
                weight.data = weight.data * 0.9

    @torch.no_grad()
    def _evaluate(self, batch, mishaps):
        """After a good step it is the only read, so that both are pending together."""
        score = self.model(self.data[batch].to(self.device)).mean()
        if "evaluation" in mishaps:
            score = score + _zero_after(mishaps["evaluation"], score)
        self.scores.append(score.item())

    def _state(self):
        return {
            "weights": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "rate": self.optimizer.param_groups[0]["lr"],
            "scale": self.scaler.get_scale(),
            "averages": self.averaged.state_dict() if self.averaged else self.averages,
            "scores": self.scores,
            # With no read, the errors of two batches may be known at once, and then raise as one.
            "errors": self.errors if self.recipe.reads else min(self.errors, 1),
        }


def check(recipe):
    """Call it in a process of its own, whose memory it limits."""
    expected = Loop(recipe, "cpu").run()
    assert expected["errors"] == (len(recipe.failures) if recipe.reads else 1)
    torch.tpu.synchronize()
    limit_memory()
    actual = Loop(recipe, "tpu").run()
    torch.testing.assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, actual), expected, rtol=1e-4, atol=1e-5)
