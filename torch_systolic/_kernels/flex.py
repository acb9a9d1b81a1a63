"""`flex_attention` on the tiled attention. Its functions are traced on one tile, and its block mask skips tiles."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import (
    _permute_strides,
    create_fw_bw_graph,
    flex_attention,
    flex_attention_autograd,
    flex_attention_backward,
)
from torch.fx import GraphModule
from torch.nn.attention.flex_attention import _vmap_for_bhqkv
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_systolic import _C
from torch_systolic._kernels import derivatives, flex_functions

# The ops take and give logarithms to base 2.
_LOG_2 = math.log(2)


class _Scoring:
    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        score_mod: Callable[..., Any],
        block_mask: Sequence[Any],
        score_buffers: Sequence[Any],
        mask_buffers: Sequence[Any],
    ) -> None:
        self._device, self._key_count = query.device, key.size(2)
        self._score_mod, self._score_buffers = score_mod, score_buffers
        self._mask_mod, self._mask_buffers = block_mask[-1], mask_buffers
        self._query_block, self._key_block = block_mask[-3:-1]
        self._full = None if block_mask[4] is None else self._dense(*block_mask[4:6])
        self._listed = self._dense(*block_mask[2:4])
        if self._full is not None:
            self._listed = self._listed | self._full

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self._device)

    def _dense(self, counts: Tensor, indices: Tensor) -> Tensor:
        """[batch, heads, query blocks, key blocks], from each row's list of blocks."""
        columns = -(-self._key_count // self._key_block)
        places = indices.where(self._count(indices.size(-1)) < counts[..., None], columns).clamp(0, columns)
        spare = torch.zeros((*counts.shape, columns + 1), dtype=torch.bool, device=self._device)
        return spare.scatter(-1, places.long(), True)[..., :columns]

    def _in_tile(self, blocks: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return blocks.index_select(-2, queries // self._query_block).index_select(-1, keys // self._key_block)

    def _places(self, scores: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
        return self._count(scores.size(0)), self._count(scores.size(1)), queries, keys

    def _is_visible(self, places: Sequence[Tensor]) -> Tensor:
        with TransformGetItemToIndex():
            mask_mod = _vmap_for_bhqkv(self._mask_mod, (), (None,) * len(self._mask_buffers))
            is_allowed: Tensor = mask_mod(*places, *self._mask_buffers)
        if self._full is not None:
            is_allowed = is_allowed | self._in_tile(self._full, *places[2:])
        return is_allowed & self._in_tile(self._listed, *places[2:])

    def visible_keys(self, arguments: list[Tensor]) -> list[Tensor]:
        rows = self._listed.any((0, 1)).index_select(0, arguments[0] // self._query_block)
        return [rows.any(0).index_select(0, self._count(self._key_count) // self._key_block)]

    def modify(self, arguments: list[Tensor]) -> list[Tensor]:
        scores, places = arguments[0], self._places(*arguments)
        with TransformGetItemToIndex():
            score_mod = _vmap_for_bhqkv(self._score_mod, (0,), (None,) * len(self._score_buffers))
            modified = score_mod(scores, *places, *self._score_buffers)
        return [modified.where(self._is_visible(places), -math.inf)]

    def gradients(self, joint: GraphModule, arguments: list[Tensor]) -> list[Tensor | None]:
        """Of the scores, then of each buffer."""
        scores, places, unmapped = arguments[0], self._places(*arguments[:3]), [None] * len(self._score_buffers)

        def at_one_score(score: Tensor, *others: Any) -> list[Any]:
            of_score, *of_buffers = flex_functions.ScoreGradients(joint).run(score, *others)
            # It has none if the function ignores the score.
            return [torch.zeros_like(score) if of_score is None else of_score, *of_buffers]

        with TransformGetItemToIndex():
            mapped = _vmap_for_bhqkv(at_one_score, (0,), (0, *unmapped), [0, *unmapped])
            of_scores, *others = mapped(scores, *places, arguments[3], *self._score_buffers)
        return [of_scores.where(self._is_visible(places), 0), *others]


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if key.size(0) not in (1, query.size(0)):
        raise RuntimeError(f"the keys' batch has size {key.size(0)}; it must be 1 or the queries', {query.size(0)}")
    return [query, *(x.to(query.dtype).expand(query.size(0), -1, -1, -1) for x in (key, value))]


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    _options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The op as a part of the function that is being traced. So is `backward`."""
    scoring = _Scoring(query, key, score_mod, block_mask, score_buffers, mask_buffers)
    output, totals, peaks = _C.scored_attention(
        _operands(query, key, value), scale, scoring.visible_keys, scoring.modify
    )
    return _permute_strides(output, query.stride()), totals / _LOG_2, peaks / _LOG_2


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    totals: Tensor,
    of_output: Tensor | None,
    of_totals: Tensor | None,
    score_mod: Callable[..., Any],
    joint: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    _options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Any, ...]:
    scoring = _Scoring(query, key, score_mod, block_mask, score_buffers, mask_buffers)
    has_gradient: list[bool] = []

    def modify_backward(arguments: list[Tensor]) -> list[Tensor]:
        gradients = scoring.gradients(joint, arguments)
        has_gradient.extend(gradient is not None for gradient in gradients[1:])
        return [gradient for gradient in gradients if gradient is not None]

    of_output = torch.zeros_like(output) if of_output is None else of_output
    of_totals = torch.zeros_like(totals) if of_totals is None else of_totals / _LOG_2
    inputs = [*_operands(query, key, value), of_output, of_totals, output, totals * _LOG_2]
    results = iter(_C.scored_attention_backward(inputs, scale, scoring.visible_keys, scoring.modify, modify_backward))
    own = [_permute_strides(next(results).sum_to_size(x.shape).to(x.dtype), x.stride()) for x in (query, key, value)]
    buffers = zip(score_buffers, has_gradient, strict=True)
    return *own, tuple(next(results).to(buffer.dtype) if has else None for buffer, has in buffers)


def _traced(function: Callable[..., Any], *arguments: Any) -> Any:
    leaves, layout = tree_flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    result_layouts = []

    def run(tensors: list[Tensor]) -> list[Any]:
        given = dict(zip(places, tensors, strict=True))
        with torch.no_grad(), torch._C._DisableAutocast():
            results = function(*tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], layout))
        flat, result_layout = tree_flatten(results)
        result_layouts.append(result_layout)
        return flat

    tensors, traces = [leaves[place] for place in places], _C.GraphTraces(arguments[0].device, 1)
    traces.trace(tensors, run)
    return tree_unflatten(traces.call(tensors) or (), result_layouts[0])


def _without_host_floats(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Any, ...]:
    score_mod, score_buffers = flex_functions.without_host_floats(score_mod, score_buffers, query)
    mask_mod, mask_buffers = flex_functions.without_host_floats(block_mask[-1], mask_buffers, query)
    return query, key, value, score_mod, (*block_mask[:-1], mask_mod), scale, options, score_buffers, mask_buffers


def autograd_forward(*arguments: Any) -> Any:
    return flex_attention_autograd(*_without_host_floats(*arguments))


def autograd_backward(*arguments: Any) -> Any:
    if derivatives.has_tangent(arguments):
        derivatives.refuse_forward_mode("flex_attention's gradient")
    with torch._C._AutoDispatchBelowAutograd():
        gradients = flex_attention_backward(*arguments)
    message = "flex_attention has no second derivative; write the attention out with matmul and softmax"
    return derivatives.as_last_derivative(gradients, arguments, message)


def eager_forward(*arguments: Any) -> Any:
    # Inference mode skips `autograd_forward`.
    return _traced(forward, *_without_host_floats(*arguments))


def eager_backward(*arguments: Any) -> Any:
    query, score_mod, joint, score_buffers = arguments[0], *arguments[7:9], arguments[12]
    if joint is None:
        examples = query.new_zeros((), requires_grad=True), *(query.new_zeros((), dtype=torch.int) for _ in range(4))
        _, joint = create_fw_bw_graph(score_mod, examples, score_buffers)
    return _traced(backward, *arguments[:8], joint, *arguments[9:])


SUBSTITUTES: dict[Any, Callable[..., Any]] = {flex_attention: forward, flex_attention_backward: backward}
