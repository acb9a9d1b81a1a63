"""What the TPU compiler charges for single ops at the sizes of real models, forward and backward.

Each is set against an elementwise op that moves as many bytes, so a lowering that a TPU does badly stands out.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import chip
from torch_systolic._runtime import events
from torch_systolic.plan import Compiler


def _floats(*sizes: int) -> Tensor:
    return torch.zeros(sizes).to("tpu").requires_grad_()


def _indices(*sizes: int) -> Tensor:
    return torch.zeros(sizes, dtype=torch.int64).to("tpu")


def _rows() -> list[Tensor]:
    return [_floats(4096, 1024)]


def _images() -> list[Tensor]:
    return [_floats(32, 128, 32, 32)]


def _rows_and_places() -> list[Tensor]:
    return [_floats(4096, 1024), _indices(4096)]


def _written(x: Tensor, place: Any, values: Tensor) -> Tensor:
    x = x.clone()
    x[place] = values
    return x


OPS: dict[str, tuple[Callable[..., Tensor], Callable[[], list[Tensor]]]] = {
    "gelu": (F.gelu, _rows),
    "dropout": (F.dropout, _rows),
    "softmax": (lambda x: x.softmax(1), _rows),
    "layer_norm": (lambda x: F.layer_norm(x, [1024]), _rows),
    "var": (lambda x: x.var(1), _rows),
    "max": (lambda x: x.max(1).values, _rows),
    "argmax": (lambda x: x.argmax(1), _rows),
    "cumsum": (lambda x: x.cumsum(1), _rows),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), _rows),
    "topk 8": (lambda x: x.topk(8).values, _rows),
    "sort": (lambda x: x.sort(1).values, _rows),
    "median": (lambda x: x.median(1).values, _rows),
    "multinomial": (lambda x: x.detach().multinomial(1), _rows),
    "tril": (torch.tril, _rows),
    "flip": (lambda x: x.flip(1), _rows),
    "roll": (lambda x: x.roll(3, 1), _rows),
    "diagonal": (lambda x: x.diagonal() * 2, _rows),
    "every other column": (lambda x: x[:, 1::2] * 2, _rows),
    "write to a slice": (lambda x: _written(x, (slice(None), slice(3, 515)), x[:, :512]), _rows),
    "write to every other column": (lambda x: _written(x, (slice(None), slice(0, None, 2)), x[:, :512]), _rows),
    "write through a mask": (lambda x: _written(x, x > 0, x.new_zeros(())), _rows),
    "unfold": (lambda x: x.unfold(1, 128, 64) * 2, _rows),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, 0), _rows),
    "cross_entropy": (F.cross_entropy, _rows_and_places),
    "one_hot": (lambda i: F.one_hot(i, 1024).float(), lambda: [_indices(4096)]),
    "embedding": (lambda x, i: F.embedding(i, x), _rows_and_places),
    "embedding_bag": (lambda x, i: F.embedding_bag(i, x, i[:512]), _rows_and_places),
    "index rows": (lambda x, i: x[i], _rows_and_places),
    "index columns": (lambda x, i: x[:, i[:512]], _rows_and_places),
    "index pairs": (lambda x, i: x[torch.arange(4096, device="tpu"), i], _rows_and_places),
    "index_add": (lambda x, i: x.index_add(0, i, x), _rows_and_places),
    "index_copy": (lambda x, i: x.index_copy(0, i[:1], x[:1]), _rows_and_places),
    "gather 1 a row": (lambda x, i: x.gather(1, i[:, None]), _rows_and_places),
    "gather rows": (lambda x, i: x.gather(0, i[:, None].expand(-1, 1024)), _rows_and_places),
    "scatter 1 a row": (lambda x, i: x.scatter(1, i[:, None], 1.0), _rows_and_places),
    "scatter_add rows": (lambda x, i: x.scatter_add(0, i[:, None].expand(-1, 1024), x), _rows_and_places),
    "searchsorted": (lambda x: torch.searchsorted(x[0].detach(), x.detach()), _rows),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), _images),
    "group_norm": (lambda x: F.group_norm(x, 32), _images),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), _images),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1), _images),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 7), _images),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 8), _images),
    "nearest upsampling": (lambda x: F.interpolate(x, scale_factor=2), _images),
    "bilinear upsampling": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), _images),
    "reflection padding": (lambda x: F.pad(x, [2] * 4, "reflect"), _images),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), _images),
    "im2col": (lambda x: F.unfold(x, 3), _images),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        lambda: [*_images(), _floats(32, 32, 32, 2)],
    ),
}


def _programs_and_bytes(function: Callable[..., Tensor], operands: list[Tensor]) -> tuple[list[str], int]:
    """The bytes are those of the operands, the result and their gradients."""
    seen: list[events.Event] = []
    with events.observe(seen.append):
        result = function(*operands)
        if result.requires_grad:
            result.backward(_floats(*result.shape).detach())
        torch.tpu.synchronize()
    programs = [event.program.stablehlo() for event in seen if isinstance(event, events.Launch)]
    return programs, sum(tensor.nbytes * (1 + tensor.requires_grad) for tensor in (*operands, result))


def measure(names: Sequence[str], tpu: str) -> Iterator[dict[str, Any]]:
    def cycles_and_bytes(function: Callable[..., Tensor], operands: Callable[[], list[Tensor]]) -> tuple[int, int]:
        with chip.as_on_a_tpu():
            programs, size = _programs_and_bytes(function, operands())
        return chip.price(compiler, programs)["cycles"], size

    with Compiler(tpu) as compiler:
        plain_cycles, plain_bytes = cycles_and_bytes(torch.relu, _rows)
        for name in names:
            cycles, size = cycles_and_bytes(*OPS[name])
            yield {"op": name, "cycles": cycles, "times relu's": round(cycles / size * plain_bytes / plain_cycles, 1)}
