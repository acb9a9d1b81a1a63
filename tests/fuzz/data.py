"""The tensors that programs start from."""

import math

import torch

inf, nan = math.inf, math.nan


def _normal(shape, source):
    return torch.randn(shape, generator=source, dtype=torch.float64)


def _among(values, shape, source):
    return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), shape, generator=source)]


def _sprinkled(values, most):
    def make(shape, source):
        # A few only, since NaN that spreads over a whole result hides every other fault.
        share = min(0.3, most / max(math.prod(shape), 1))
        chosen = torch.rand(shape, generator=source) < share
        return torch.where(chosen, _among(values, shape, source), _normal(shape, source))

    return make


def _scaled(factors):
    return lambda shape, source: _normal(shape, source) * _among(factors, (), source)


KINDS = {
    "noise": _normal,
    "ties": lambda shape, source: _among([-2, -1, -0.3, 0, 0.3, 1, 2, 3], shape, source),
    "constant": lambda shape, source: _among([0, 1, -1, 0.1, 3.7, 1e4], (), source).expand(shape),
    "probabilities": lambda shape, source: (_normal(shape, source) * 0.4 + 0.5).clamp(0, 1),
    "multiples": lambda shape, source: _among(range(-3, 12), shape, source) * _among([3, 7, 41, 49], (), source),
    "not finite": _sprinkled([nan, inf, -inf], 3),
    "infinite": _sprinkled([inf, -inf, -inf], 3),
    "zeros": _sprinkled([0.0, -0.0], 8),
    "outliers": _sprinkled([1e4, -1e4, 1e12, -1e12, 1e25, -1e25, 1e-25], 4),
    "tails": _scaled([8, 30, 100]),
    "huge": _scaled([1e3, 1e5, 1e10, 1e25]),
    "tiny": _scaled([1e-4, 1e-10, 1e-25]),
}


def sample(kind, shape, dtype, seed):
    values = KINDS[kind](shape, torch.Generator().manual_seed(seed))
    if dtype == torch.bool:
        return values > 0.2
    if not dtype.is_floating_point:
        values = (values if kind == "multiples" else values * 3).nan_to_num().clamp(-(2**30), 2**30).long()
    return values.to(dtype).contiguous()


def indices(limit, shape, seed):
    """Positions below `limit`, which may repeat."""
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(seed))


def distinct_indices(shape, dim, count, seed):
    """For each line along `dim` of an array of `shape`, `count` different positions in it."""
    order = torch.rand(shape, generator=torch.Generator().manual_seed(seed)).argsort(dim)
    return order.narrow(dim, 0, count).contiguous()
