"""The parts of a large model's step: attention, experts, the loss and embeddings, forward and backward."""

import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

_HEADS, _WIDTH, _WINDOW, _DOCUMENTS = 2, 64, 256, 8


def _measured(function: Callable[..., Tensor], inputs: Sequence[Tensor], runs: int = 3) -> dict[str, Any]:
    """The median time of the runs after the first, and on the device the most that they hold besides their inputs."""
    times = []
    for _ in range(1 + runs):
        torch.tpu.synchronize()
        before, began = torch.tpu.memory_allocated(), time.perf_counter()
        torch.tpu.reset_peak_memory_stats()
        total = function(*inputs).sum()
        grads = torch.autograd.grad(total, inputs) if total.requires_grad else ()
        total.item()
        times.append(time.perf_counter() - began)
        del grads
    peak = (torch.tpu.max_memory_allocated() - before) / 1e6
    return {"ms": round(statistics.median(times[1:]) * 1000), "peak MB": round(peak, 1) if peak else "-"}


def _random(device: str, *shapes: tuple[int, ...], has_grad: bool = True) -> list[Tensor]:
    return [torch.randn(shape).to(device).requires_grad_(has_grad) for shape in shapes]


def _block_mask(name: str, length: int, device: str) -> BlockMask:
    span = length // _DOCUMENTS
    masks = {
        "none": lambda _b, _h, row, _column: row >= 0,
        "causal": lambda _b, _h, row, column: row >= column,
        "window": lambda _b, _h, row, column: (row >= column) & (row - column < _WINDOW),
        "documents": lambda _b, _h, row, column: (row >= column) & (row // span == column // span),
    }
    return create_block_mask(masks[name], None, None, length, length, device)


def attention_by_length() -> Iterator[dict[str, Any]]:
    flex = torch.compile(flex_attention, dynamic=False)
    for length in (2048, 8192, 32768):
        inputs = _random("tpu", *[(1, _HEADS, length, _WIDTH)] * 3)
        for name in ("none", "causal", "window", "documents"):
            torch.compiler.reset()
            attend = functools.partial(flex, block_mask=_block_mask(name, length, "tpu"))
            yield {"tokens": length, "mask": name, **_measured(attend, inputs, runs=1)}


def attention_beside_peers(length: int = 4096) -> Iterator[dict[str, Any]]:
    """Inductor's flex attention has no backward pass on the CPU, so all are timed forward too."""
    for device, form, has_grad in [(d, f, g) for g in (False, True) for f in ("sdpa", "flex") for d in ("cpu", "tpu")]:
        if (device, form, has_grad) == ("cpu", "flex", True):
            continue
        attend: Any = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        if form == "flex":
            torch.compiler.reset()
            attend = functools.partial(torch.compile(flex_attention), block_mask=_block_mask("causal", length, device))
        with warnings.catch_warnings(action="ignore"):
            figures = _measured(attend, _random(device, *[(1, _HEADS, length, _WIDTH)] * 3, has_grad=has_grad))
        yield {"causal attention": form, "device": device, "backward": has_grad, **figures}


def experts(tokens: int = 8192, width: int = 512) -> Iterator[dict[str, Any]]:
    for count in (1, 8, 64):
        sizes = torch.randint(count, (tokens,)).bincount(minlength=count).to("tpu")
        inputs = _random("tpu", (tokens, width), (count, width, width))
        product = functools.partial(torch.tpu.ops.ragged_dot, group_sizes=sizes)
        figures = _measured(lambda *x, product=product: product(*x).square(), inputs)
        yield {"experts": count, "weights MB": round(inputs[1].nbytes / 1e6, 1), **figures}


def loss(tokens: int = 8192, words: int = 152_000, width: int = 64) -> Iterator[dict[str, Any]]:
    fused = functools.partial(F.linear_cross_entropy, target=torch.randint(words, (tokens,)).to("tpu"))
    figures = _measured(fused, _random("tpu", (tokens, width), (words, width)), runs=1)
    yield {"tokens": tokens, "words": words, "logits would take MB": tokens * words * 4 // 10**6, **figures}


def sparse_steps(width: int = 64, batch: int = 2048, steps: int = 30) -> Iterator[dict[str, Any]]:
    """A step of an embedding with sparse gradients, whose cost should not follow the table's rows."""
    kinds = torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam
    for kind, rows in itertools.product(kinds, (200_000, 2_000_000)):
        table = torch.nn.Embedding(rows, width, sparse=True, device="tpu")
        optimizer, times = kind(table.parameters()), []
        for step in range(steps):
            if step == steps // 2:
                torch.tpu.reset_peak_memory_stats()
            began = time.perf_counter()
            table(torch.randint(20_000, (batch,)).to("tpu")).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.tpu.synchronize()
            times.append(time.perf_counter() - began)
        peak = (torch.tpu.max_memory_allocated() - torch.tpu.memory_allocated()) / 1e6
        yield {
            "optimizer": kind.__name__,
            "rows": rows,
            "ms": round(statistics.median(times[steps // 2 :]) * 1000, 1),
            "peak MB": round(peak, 1),
        }


TABLES = attention_by_length, attention_beside_peers, experts, loss, sparse_steps
