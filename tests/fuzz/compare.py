"""Tells a wrong result from an ill-conditioned one."""

import torch

from tests.fuzz.program import namespace
from tests.fuzz.subnormals import subnormals_as_on_the_device

# How many last places of its own dtype a result may differ by without a reason.
LAST_PLACES = 2
# How far a result may lie beyond the right ones, in multiples of the distance between those.
REACH = 2


def identical(a, b):
    return (a == b) | (a.isnan() & b.isnan())


class RightValues:
    """For each element, the values that correct implementations were seen to give."""

    def __init__(self, expected):
        self._dtype = expected.dtype
        self._seen = expected.double()[None] if expected.is_floating_point() else expected[None]

    def add(self, other):
        if other.shape == self._seen.shape[1:]:
            self._seen = torch.cat([self._seen, other.to(self._seen.dtype)[None]])

    def admit(self, actual):
        """Which elements are right. A NaN or an infinity is right only where that very one was seen."""
        seen, actual = self._seen, actual.to(self._seen.dtype)
        if not self._dtype.is_floating_point:
            return (seen.amin(0) <= actual) & (actual <= seen.amax(0))
        low = torch.where(seen.isfinite(), seen, torch.inf).amin(0)
        high = torch.where(seen.isfinite(), seen, -torch.inf).amax(0)
        info = torch.finfo(self._dtype)
        slack = REACH * (high - low) + LAST_PLACES * info.eps * actual.abs().clamp(min=info.tiny)
        is_near = actual.isfinite() & (low <= high) & (low - slack <= actual) & (actual <= high + slack)
        # Where rounding alone decides whether a value is finite, it is at a pole or an edge, and any size is right.
        is_unbounded = actual.isfinite() & seen.isfinite().any(0) & ~seen.isfinite().all(0)
        return identical(seen, actual).any(0) | is_near | is_unbounded


def _describe(wrong, actual, expected):
    place = tuple(wrong.nonzero()[0].tolist())
    return f"{actual[place].item()} for {expected[place].item()} at {list(place)}, and {int(wrong.sum()) - 1} more"


def _classes(x):
    return x.isnan() + 2 * x.isposinf() + 3 * x.isneginf()


def first_mismatch(labels, actual, expected, other_runs):
    """A kind of fault and a description, or None. `other_runs` is drawn from only while something is unexplained."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        # The size of `x[mask]` is as ill-conditioned as the mask.
        shapes = [x.shape for x in actual]
        if any([x.shape for x in run] != [x.shape for x in expected] for run in other_runs):
            return None
        return "shape", f"the shapes of {labels} are {shapes}, not {[x.shape for x in expected]}"
    doubts = {}
    for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.dtype != wanted.dtype:
            return "dtype", f"{labels[i]} is {got.dtype}, not {wanted.dtype}"
        if not identical(got, wanted).all():
            doubts[i] = RightValues(wanted)
    while doubts := {i: right for i, right in doubts.items() if not right.admit(actual[i]).all()}:
        if (run := next(other_runs, None)) is None:
            i, right = next(iter(doubts.items()))
            wrong = ~right.admit(actual[i])
            of_other_class = wrong & (_classes(actual[i]) != _classes(expected[i]))
            kind, wrong = ("class", of_other_class) if of_other_class.any() else ("value", wrong)
            return kind, f"{labels[i]} has {_describe(wrong, actual[i], expected[i])}"
        for i, right in doubts.items():
            right.add(run[i])
    return None


def second_value(program, actual):
    """Checks each reread against the device's own value of the tensor, so that rounding is no excuse."""
    for position, (name, reader) in enumerate(program.rereads, len(program.outputs)):
        got, y = actual[position], actual[program.outputs.index(name)]
        plain = eval(reader, namespace(), {"y": y})
        with subnormals_as_on_the_device():
            flushed = eval(reader, namespace(), {"y": y})
        if (wrong := ~(identical(got, plain) | identical(got, flushed))).any():
            return "two values", f"with y = {name}, {reader} has {_describe(wrong, got, plain)}"
    return None
