"""The entries of PyTorch's op_db and module_db, and the cases that each check makes of their samples."""

import contextlib
import functools
import math
import random
import zlib

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.conformance.case import Case, OnHost
from tests.conformance.invariants import FACTORISATIONS, INVARIANTS
from tests.conformance.results import ANY_DTYPE

EDGES = [0.0, -0.0, 0.1, -0.5, 1, -1, 2.5, -7, 30, -100, 1e-20, 1e20, math.inf, -math.inf, math.nan]

# Random entries reseed around every call, but judging a distribution takes many different draws.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _gradients(outputs, inputs):
    """Of a weighted sum of the outputs. The weights are exact in every floating dtype."""
    outputs = [y for y in _tensors_in(outputs) if y.requires_grad]
    inputs = [x for x in _tensors_in(inputs) if x.requires_grad]
    generator = torch.Generator().manual_seed(0)

    def weights(y):
        parts = torch.randint(-8, 9, (2, *y.shape), generator=generator) / 4
        return (torch.complex(*parts) if y.is_complex() else parts[0]).to(y.dtype).to(y.device)

    return torch.autograd.grad(outputs, inputs, [weights(y) for y in outputs], materialize_grads=True)


def _edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point or dtype.is_complex:
        return torch.tensor(EDGES).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([1, -1, 2, -3, 7, 64, 100, limits.max, limits.min + 1]).to(dtype)


def _noncontiguous(x):
    return noncontiguous_like(x) if x.layout == torch.strided else x


def _channels_last(x):
    memory_format = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return x.contiguous(memory_format=memory_format) if memory_format and x.layout == torch.strided else x


def _in_layout(relayout, cases):
    for case in cases:
        before = (case.args, case.kwargs)
        args, kwargs = after = tree_map_only(torch.Tensor, relayout, before)
        if any(old is not new for old, new in zip(_tensors_in(before), _tensors_in(after), strict=True)):
            yield Case(case.number, case.function, args, kwargs, case.invariants)


class Entry:
    """A subclass has a method for each check that applies to it, which takes a dtype and yields cases."""

    def __init__(self, name, info):
        self.name = name
        self.info = info

    def supports(self, dtype_name):
        return dtype_name == ANY_DTYPE or getattr(torch, dtype_name) in self.info.supported_dtypes("cpu")

    def cases(self, check, dtype_name):
        seed = zlib.crc32(self.name.encode())
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        make = getattr(self, check, None)
        return list(make(getattr(torch, dtype_name, None))) if make else []

    def noncontiguous(self, dtype):
        return _in_layout(_noncontiguous, self.calls(dtype))

    def channels_last(self, dtype):
        return _in_layout(_channels_last, self.calls(dtype))


class OpEntry(Entry):
    def _samples(self, dtype, requires_grad=False):
        return enumerate(self.info.sample_inputs_func(self.info, "cpu", dtype, requires_grad))

    def _case(self, number, sample, function, **options):
        args = (sample.input, *sample.args)
        if self.name == "tensor_split":
            args = (sample.input, *map(OnHost, sample.args))
        # A few samples of these leave the device to the default.
        placed = {"device": "cpu"} if self.info.name in ("arange", "linspace", "logspace") else {}
        return Case(number, function, args, placed | sample.kwargs, **options)

    def _with_facts(self, number, sample, function, leading=()):
        """For a function that returns the op's result and some facts about the call."""
        of_result = INVARIANTS.get(self.name, lambda result, /, *args, **kwargs: result)
        return self._case(
            number, sample, function, invariants=lambda r, /, *a, **k: (of_result(r[0], *a, **k), r[1]), leading=leading
        )

    def calls(self, dtype):
        for number, sample in self._samples(dtype):
            yield self._case(number, sample, self.info.op, invariants=INVARIANTS.get(self.name))

    def values(self, dtype):
        def result_and_arguments(*args, **kwargs):
            # The arguments show whether the op wrote to just those that it should.
            result = self.info.op(*args, **kwargs)
            return result, [x for x in _tensors_in((args, kwargs)) if x.layout == torch.strided and x.is_contiguous()]

        for number, sample in self._samples(dtype):
            yield self._with_facts(number, sample, result_and_arguments)

    def edges(self, dtype):
        x = _edge_values(dtype)
        if "polynomial" in self.name and dtype == torch.int32:
            # These take a step for each degree.
            x = _edge_values(torch.int16).to(dtype)
        if isinstance(self.info, BinaryUfuncInfo):
            yield Case(0, self.info.op, (x[:, None], x), {})
        elif isinstance(self.info, UnaryUfuncInfo):
            sample = next(sample for _, sample in self._samples(dtype))
            yield Case(0, self.info.op, (x, *sample.args), sample.kwargs)
        elif isinstance(self.info, ReductionOpInfo):
            yield Case(0, self.info.op, (torch.cartesian_prod(x, x),), {"dim": 1})

    def grad(self, dtype):
        def gradients(select, *args, **kwargs):
            return _gradients(select(self.info.op(*args, **kwargs)), (args, kwargs))

        if self.info.supports_autograd and dtype in self.info.supported_backward_dtypes("cpu"):
            for number, sample in self._samples(dtype, requires_grad=True):
                select = FACTORISATIONS.get(self.name, sample.output_process_fn_grad)
                yield self._case(number, sample, functools.partial(gradients, select))

    def inplace(self, dtype):
        def written(x, /, *args, **kwargs):
            result = self.info.inplace_variant(x, *args, **kwargs)
            return x, result is x

        if self.info.inplace_variant:
            for number, sample in self._samples(dtype):
                if not sample.broadcasts_input:
                    yield self._with_facts(number, sample, written)

    def out(self, dtype):
        def written(like, resizes, dtypes, *args, **kwargs):
            devices = [x.device for x in _tensors_in((args, kwargs))]
            device = kwargs.get("device", devices[0] if devices else "cpu")

            def blank(y, dtype):
                return torch.full([0] if resizes else y.shape, 1, dtype=dtype).to(device)

            out = blank(like, *dtypes) if isinstance(like, torch.Tensor) else tuple(map(blank, like, dtypes))
            result = self.info.op(*args, **kwargs, out=out)
            return out, all(a is b for a, b in zip(_tensors_in(result), _tensors_in(out), strict=False))

        if self.info.supports_out:
            for number, sample in self._samples(dtype):
                # The CPU cannot run every sample.
                with contextlib.suppress(Exception):
                    like = self._case(number, sample, self.info.op).run("cpu")
                    # As arguments they are widened with the rest for the reference in float64.
                    dtypes = [y.dtype for y in _tensors_in(like)]
                    yield self._with_facts(number, sample, functools.partial(written, like, number % 2 == 1), (dtypes,))

    def errors(self, _):
        if self.info.error_inputs_func:
            for number, error in enumerate(self.info.error_inputs_func(self.info, "cpu")):
                yield self._case(number, error.sample_input, self.info.op)


def _forward(module, *args, **kwargs):
    return module(*args, **kwargs), list(module.buffers())


def _backward(module, *args, **kwargs):
    return _gradients(module(*args, **kwargs), (args, kwargs, list(module.parameters())))


class ModuleEntry(Entry):
    def _case(self, number, sample, function, dtype, training):
        module = self.info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        module.to(dtype).train(training)
        args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
        if self.info.is_lazy:
            module(*args, **kwargs)
        return Case(number, function, (module, *args), kwargs)

    def _cases(self, function, dtype, requires_grad):
        samples = [
            (sample, training)
            for training in ([True, False] if self.info.train_and_eval_differ else [True])
            for sample in self.info.module_inputs_func(self.info, "cpu", dtype, requires_grad, training)
            if sample.forward_input is not None
        ]
        for number, (sample, training) in enumerate(samples):
            yield self._case(number, sample, function, dtype, training)

    def calls(self, dtype):
        # Without autograd, the transformer layers take their fused paths in evaluation mode.
        return self._cases(torch.no_grad()(_forward), dtype, requires_grad=False)

    values = calls

    def grad(self, dtype):
        return self._cases(_backward, dtype, requires_grad=True)

    def errors(self, _):
        if self.info.module_error_inputs_func:
            errors = self.info.module_error_inputs_func(self.info, "cpu", torch.float32, False, True)
            for number, error in enumerate(errors):
                if error.error_on == ModuleErrorEnum.FORWARD_ERROR:
                    yield self._case(number, error.module_error_input, _forward, torch.float32, True)


ENTRIES = {
    entry.name: entry
    for entry in [
        *(OpEntry(info.full_name, info) for info in common_methods_invocations.op_db),
        *(ModuleEntry(info.name, info) for info in module_db),
    ]
}
