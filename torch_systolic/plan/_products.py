"""The work of matrix products, all of which the TPU compiler turns into convolutions.

Field numbers are those of hlo.proto and xla_data.proto.
"""

import functools
from collections.abc import Iterator

from torch_systolic.plan._hlo import Instruction

# By xla.PrecisionConfig.Precision.
_PASSES = {0: 1, 1: 3, 2: 6}


def products_in(step: Instruction) -> Iterator[tuple[int, int]]:
    """The flops of each, and how many passes through the matrix unit it takes."""
    if step.opcode == "fusion":
        for instruction in step.called[0].instructions:
            yield from products_in(instruction)
    elif step.opcode == "convolution":
        is_wide = any(operand.results[0].torch_type.startswith("float32") for operand in step.operands)
        precision = max(step.proto.message(51).integers(1), default=0)
        if precision not in _PASSES:
            raise RuntimeError(
                f"the compiler gives {step.name} the precision {precision}, which this version cannot read"
            )
        yield _flops(step), _PASSES[precision] if is_wide else 1


def _flops(convolution: Instruction) -> int:
    image, kernel, output = (instruction.results[0].sizes for instruction in (*convolution.operands, convolution))
    axes = convolution.proto.message(16)
    flops = 2 * output[axes.integer(9)] * output[axes.integer(10)] * kernel[axes.integer(3)]
    windows = convolution.proto.message(15).messages(1)
    for window, image_axis, output_axis in zip(windows, axes.integers(11), axes.integers(12), strict=True):
        flops *= _taps(image[image_axis], output[output_axis], *map(window.integer, (1, 2, 3, 5, 6)))
    return flops


@functools.cache
def _taps(inputs: int, outputs: int, window: int, stride: int, padding: int, spread: int, dilation: int) -> int:
    """Along one axis, the pairs of an output and a place in the window that fall on neither padding nor a hole."""
    taps = 0
    for place in range(window):
        first = place * spread - padding
        reached = range(first, first + outputs * stride, stride)
        if inputs < outputs:
            taps += sum(element * dilation in reached for element in range(inputs))
        else:
            taps += sum(at % dilation == 0 and 0 <= at < inputs * dilation for at in reached)
    return taps
