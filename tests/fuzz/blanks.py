"""Fills the blanks of a template. Each blank is a method of `Blanks`, and keeps its value throughout one line."""

import torch

from tests.fuzz import data
from tests.fuzz.draft import UnfitError

FLOATS = [torch.float32] * 6 + [torch.bfloat16] * 2 + [torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int64, torch.int32, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = FLOATS * 4 + INTEGERS + [torch.bool] * 2
KINDS = ["noise"] * 5 + ["ties"] * 2 + list(data.KINDS)
NUMBERS = [
    "0",
    "1",
    "-1",
    "2",
    "3",
    "41",
    "0.0",
    "1.0",
    "0.5",
    "0.1",
    "0.37",
    "-0.3",
    "-2.5",
    "1e-8",
    "1e4",
    "12582912.0",
    "1e20",
    "1e-20",
]


def sampled(random, shapes, dtype):
    """The expressions for a new input, one for each iteration's shape."""
    return [f'sample("{random.choice(KINDS)}", {shape}, {dtype}, {random.randrange(1000)})' for shape in shapes]


def _broadcasts_to(shape, target):
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


class Blanks(dict):
    def __init__(self, draft, random, x, writes):
        super().__init__(x=x)
        self._draft = draft
        self._random = random
        self._writes = writes
        self._shapes = draft.shapes(x)
        self._rank = len(self._shapes[0])
        self._dtype = draft.values(x)[0].dtype

    def __missing__(self, blank):
        self[blank] = getattr(self, blank.removesuffix("2"))()
        return self[blank]

    def _operand(self, shapes, dtype):
        is_leaf = bool(self._draft.leaves) and dtype.is_floating_point and self._random.random() < 0.5
        name = self._draft.add_input(sampled(self._random, shapes, dtype), is_leaf)
        self._draft.operands.insert(0, name)
        return name

    def _existing(self, fits):
        """An operand that fits in every iteration, if there is one and chance takes it."""
        draft = self._draft
        names = [name for name in draft.operands if all(map(fits, draft.values(name), self._shapes))]
        others = [name for name in names if name != self["x"]]
        if not names or self._random.random() < (0.3 if others else 0.7):
            return None
        name = self._random.choice(names + others * 2)
        return f"{name}.clone()" if self._writes and draft.share_memory(name, self["x"]) else name

    def _twin(self):
        """Another input with the values of `x`, so that operands are equal without the compiler knowing."""
        expressions = self._draft.inputs.get(self["x"])
        return self._draft.add_input(expressions) if expressions and self._random.random() < 0.25 else None

    def _narrower_shapes(self):
        if self._random.random() < 0.6:
            return self._shapes
        first = self._random.randint(0, self._rank)
        kept = [self._random.random() < 0.7 for _ in range(self._rank)]
        return [tuple(n if keep else 1 for n, keep in zip(shape, kept, strict=True))[first:] for shape in self._shapes]

    def _indices(self, expression):
        return self._draft.add_input([expression(shape, self._random.randrange(1000)) for shape in self._shapes])

    def _at_least(self, rank):
        if self._rank < rank:
            raise UnfitError

    def y(self):
        """A tensor of any dtype that broadcasts to `x`."""
        dtype = self._dtype if self._random.random() < 0.7 else self._random.choice(DTYPES)
        found = self._twin() or self._existing(lambda value, shape: _broadcasts_to(value.shape, shape))
        return found or self._operand(self._narrower_shapes(), dtype)

    def s(self):
        """A tensor of the same shape and dtype as `x`."""
        found = self._twin() or self._existing(lambda value, shape: value.shape == shape and value.dtype == self._dtype)
        return found or self._operand(self._shapes, self._dtype)

    def m(self):
        """A mask that broadcasts to `x`."""
        if self._random.random() < 0.3:
            return f"({self['x']} > {self._random.choice(['0', '0.3', self['y']])})"
        found = self._existing(lambda value, shape: value.dtype == torch.bool and _broadcasts_to(value.shape, shape))
        return found or self._operand(self._narrower_shapes(), torch.bool)

    def r(self):
        """A row of `x`'s width."""
        return self._operand([shape[-1:] for shape in self._shapes], self._dtype)

    def w(self):
        """A matrix that `x` can be multiplied by."""
        width = self._random.choice([1, 3, 8, 17])
        return self._operand([(*shape[-1:], width) for shape in self._shapes], self._dtype)

    def d(self):
        """An axis of `x`."""
        self._at_least(1)
        return self._random.randrange(self._rank)

    def e(self):
        """Another axis, if there is one."""
        return self._random.choice([axis for axis in range(self._rank) if axis != self["d"]] or [0])

    def at(self):
        """The start of a subscript that indexes the axis `d`."""
        return ":, " * self["d"]

    def i(self):
        """A list of positions along `d`, which may repeat."""
        d, count = self["d"], self._random.choice([None, None, 1, 3])
        return self._indices(lambda shape, seed: f"indices({shape[d]}, ({count or shape[d]},), {seed})")

    def i0(self):
        """The same along the first axis."""
        self._at_least(1)
        return self._indices(lambda shape, seed: f"indices({shape[0]}, ({shape[0]},), {seed})")

    def u(self):
        """A list of different positions along `d`."""
        d, part = self["d"], self._random.choice([1, 2])
        return self._indices(lambda shape, seed: f"distinct_indices(({shape[d]},), 0, {-(-shape[d] // part)}, {seed})")

    def g(self):
        """Positions along `d` in the shape of `x`, which may repeat."""
        d = self["d"]
        return self._indices(lambda shape, seed: f"indices({shape[d]}, {shape}, {seed})")

    def q(self):
        """Different positions along `d` for each line of `x`."""
        d, part = self["d"], self._random.choice([1, 2])
        return self._indices(lambda shape, seed: f"distinct_indices({shape}, {d}, {-(-shape[d] // part)}, {seed})")

    def labels(self):
        """Classes for the logits `x`."""
        self._at_least(2)
        return self._indices(lambda shape, seed: f"indices({shape[1]}, {shape[:1] + shape[2:]}, {seed})")

    def heads(self):
        """A subscript that makes `x` [batch, heads, length, width]."""
        self._at_least(2)
        return "None, " * (4 - self._rank) + "..."

    def visible(self):
        """Which rows of `x` attend to which."""
        self._at_least(2)
        return self._operand([(shape[-2],) * 2 for shape in self._shapes], torch.bool)

    def bias(self):
        """What is added to the scores of `x`'s rows."""
        self._at_least(2)
        return self._operand([(shape[-2],) * 2 for shape in self._shapes], self._dtype)

    def c(self):
        """A Python number."""
        return self._random.choice(NUMBERS)

    def n(self):
        """A divisor."""
        return self._random.choice([2, 3, 7, 41, 49, -3])

    def p(self):
        """An exponent."""
        return self._random.choice([2, 3, 4, 0, 1, -1, -2, 0.5, -0.5, 0.45, 1.5])

    def guard(self):
        """A small number that keeps a result from zero. The last two are subnormal in float32."""
        return self._random.choice([1e-6, 1e-12, 1e-30, 1e-40, 1e-45])

    def b(self):
        return self._random.randint(0, 1)

    def j(self):
        return self._random.randint(-2, 2)

    def k(self):
        return self._random.randint(1, 3)

    def keep(self):
        return self._random.random() < 0.5

    def t(self):
        """A floating dtype."""
        return self._random.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])

    def z(self):
        """A signed integer dtype."""
        return self._random.choice([torch.int64, torch.int32, torch.int8])

    def order(self):
        return self._random.choice([1, 2, 2, 3, "inf"])

    def reduce(self):
        return self._random.choice(['"sum"', '"mean"', '"amax"', '"amin"'])
