"""Our estimate of a StableHLO module that others wrote, which jaxlib parses. Attributes are packed as in csrc/ir."""

import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_systolic import _C
from torch_systolic.plan._costs import Costs

_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
_COMBINERS = {"add": 0, "or": 0, "multiply": 1, "and": 1, "maximum": 2, "minimum": 3}
_AXES = {"broadcast_in_dim": "broadcast_dimensions", "transpose": "permutation", "reverse": "dimensions"}
_AXIS = {"iota": "iota_dimension", "concatenate": "dimension"}


@dataclass
class Op:
    name: str
    types: list[tuple[str, list[int]]]
    results: list[int]
    operands: list[int] = field(default_factory=list)
    attributes: list[int] = field(default_factory=list)
    functions: list["Function"] = field(default_factory=list)


@dataclass
class Function:
    ops: list[Op] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


def estimate(text: str) -> tuple[int, Costs]:
    """The bytes of its arguments, and its costs."""
    from jax.interpreters import mlir
    from jaxlib.mlir import ir

    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        functions = {one.attributes["sym_name"].value: one for one in module.body.operations}
        main: Any = functions["main"]
        notes = enumerate(_given(main).get("arg_attrs", []))
        donations = [(i, note["tf.aliasing_output"].value) for i, note in notes if "tf.aliasing_output" in note]
        function, _ = _Reader(functions).function(main.regions[0].blocks[0])
    argument_bytes, rows = _C.estimate_outline(function, donations)
    return argument_bytes, Costs.of(rows)


class _Reader:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        self._numbers = itertools.count()

    def function(self, block: Any) -> tuple[Function, list[Any]]:
        """Also gives the values from outside that it uses, which are its last parameters."""
        names: dict[Any, int] = {}
        function = Function()
        parameters = [self._parameter(argument, names) for argument in block.arguments]
        captures = list(dict.fromkeys(_captures(block)))
        parameters += [self._parameter(value, names) for value in captures]
        function.ops += parameters
        function.outputs = self._inline(block, names, function.ops)
        return function, captures

    def _parameter(self, value: Any, names: dict[Any, int]) -> Op:
        names[value] = next(self._numbers)
        return Op("parameter", [_type_of(value)], [names[value]])

    def _inline(self, block: Any, names: dict[Any, int], ops: list[Op]) -> list[int]:
        *body, end = (one.operation for one in block.operations)
        for op in body:
            operands = [names[operand] for operand in op.operands]
            if op.name == "func.call":
                inner = self._functions[op.attributes["callee"].value].regions[0].blocks[0]
                results = self._inline(inner, dict(zip(inner.arguments, operands, strict=True)), ops)
            else:
                ops += self._ops(op, operands, names)
                results = ops[-1].results
            names.update(zip(op.results, results, strict=True))
        return [names[operand] for operand in end.operands]

    def _ops(self, op: Any, operands: list[int], names: dict[Any, int]) -> Iterator[Op]:
        types = [_type_of(result) for result in op.results]
        read = Op(op.name, types, [next(self._numbers) for _ in types], operands, _attributes(op))
        if op.name == "chlo.square":
            read.name, read.operands = "stablehlo.multiply", operands * 2
        elif op.name == "stablehlo.constant" and len(read.attributes) == 1 and types[0][1]:
            yield (scalar := Op(op.name, [(types[0][0], [])], [next(self._numbers)], [], read.attributes))
            read = Op("stablehlo.broadcast_in_dim", types, read.results, scalar.results)
        elif op.name == "stablehlo.while":
            for region in op.regions:
                function, captures = self.function(region.blocks[0])
                read.functions.append(function)
                read.operands += [names[value] for value in captures]
        yield read


def _captures(block: Any) -> Iterator[Any]:
    own = {*block.arguments, *(result for op in block.operations for result in op.results)}
    for op in block.operations:
        inner = (value for region in op.regions for value in _captures(region.blocks[0]))
        yield from (value for value in (*op.operands, *inner) if value not in own)


def _given(op: Any) -> dict[str, Any]:
    return {key: op.attributes[key] for key in op.attributes}


def _type_of(value: Any) -> tuple[str, list[int]]:
    return str(value.type.element_type), list(value.type.shape)


def _lists(*lists: Iterable[int]) -> list[int]:
    return [word for one in map(list, lists) for word in (len(one), *one)]


def _attributes(op: Any) -> list[int]:
    name, given = op.name.partition(".")[2], op.attributes
    if name in _AXES:
        return list(given[_AXES[name]])
    if name in _AXIS:
        return [given[_AXIS[name]].value]
    if name in _COLLECTIVES:
        return [_COLLECTIVES.index(name), 0, 0, 0, given["replica_groups"].type.shape[1]]
    match name:
        case "constant" if not str(op.result.type.element_type).startswith(("f", "bf", "complex")):
            values = [given["value"].get_splat_value().value] if given["value"].is_splat else given["value"]
            return [(int(value) + 2**63) % 2**64 - 2**63 for value in values]
        case "compare":
            return [_COMPARISONS.index(str(given["comparison_direction"])[-3:-1]), 0]
        case "slice":
            return [*_lists(given["start_indices"], given["limit_indices"]), *given["strides"]]
        case "pad":
            return [*_lists(given["edge_padding_low"], given["edge_padding_high"]), *given["interior_padding"]]
        case "reduce":
            combiner = op.regions[0].blocks[0].operations[0].name.partition(".")[2]
            return [_COMBINERS.get(combiner, 0)] * (len(op.results) == 1) + list(given["dimensions"])
        case "while":
            return [len(op.operands)]
        case "dot_general":
            return _dot(op)
        case "convolution":
            return _convolution(op)
    return [zlib.crc32(" ".join(str(given[key]) for key in given).encode())]


def _precision(op: Any) -> int:
    text = str(_given(op).get("precision_config", ""))
    return len(re.findall("HIGH|EST", text.partition(",")[0]))


def _dot(op: Any) -> list[int]:
    from jaxlib.mlir.dialects import stablehlo

    axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    summed = axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions
    return [*_lists(*summed, axes.lhs_batching_dimensions, axes.rhs_batching_dimensions), _precision(op)]


def _convolution(op: Any) -> list[int]:
    from jaxlib.mlir.dialects import stablehlo

    given = _given(op)
    axes = stablehlo.ConvDimensionNumbers(given["dimension_numbers"])
    rank = len(axes.input_spatial_dimensions)

    def listed(key: str, usual: Sequence[int]) -> list[int]:
        return list(given.get(key, usual))

    padding = listed("padding", [0] * 2 * rank)
    strides, dilations, spreads = (
        listed(key, [1] * rank) for key in ("window_strides", "rhs_dilation", "lhs_dilation")
    )
    return [
        *_lists([], strides, padding[::2], padding[1::2], dilations, spreads),
        *_lists(
            [axes.input_batch_dimension, axes.input_feature_dimension, *axes.input_spatial_dimensions],
            [
                axes.kernel_output_feature_dimension,
                axes.kernel_input_feature_dimension,
                *axes.kernel_spatial_dimensions,
            ],
            [axes.output_batch_dimension, axes.output_feature_dimension, *axes.output_spatial_dimensions],
        ),
        given["feature_group_count"].value,
        given["batch_group_count"].value,
        _precision(op),
    ]
