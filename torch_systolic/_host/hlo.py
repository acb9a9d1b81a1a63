"""What all readers of a compiled program need. Field numbers are those of hlo.proto and xla_data.proto."""

from collections.abc import Iterator
from typing import NamedTuple

from torch_systolic._host.protobuf import Message


class Element(NamedTuple):
    xla_name: str
    torch_name: str
    bits: int

    def bytes_of(self, count: int) -> int:
        return -(-count * self.bits // 8)


# By xla.PrimitiveType.
_ELEMENTS = {
    1: Element("pred", "bool", 8),
    2: Element("s8", "int8", 8),
    3: Element("s16", "int16", 16),
    4: Element("s32", "int32", 32),
    5: Element("s64", "int64", 64),
    6: Element("u8", "uint8", 8),
    7: Element("u16", "uint16", 16),
    8: Element("u32", "uint32", 32),
    9: Element("u64", "uint64", 64),
    10: Element("f16", "float16", 16),
    11: Element("f32", "float32", 32),
    12: Element("f64", "float64", 64),
    15: Element("c64", "complex64", 64),
    16: Element("bf16", "bfloat16", 16),
    18: Element("c128", "complex128", 128),
    19: Element("f8e5m2", "float8_e5m2", 8),
    20: Element("f8e4m3fn", "float8_e4m3fn", 8),
    # No tensor has these, but the compiler or a Pallas kernel may narrow an array to them.
    21: Element("s4", "int4", 4),
    22: Element("u4", "uint4", 4),
    23: Element("f8e4m3b11fnuz", "float8_e4m3b11fnuz", 8),
    26: Element("s2", "int2", 2),
    27: Element("u2", "uint2", 2),
    30: Element("s1", "int1", 1),
    31: Element("u1", "uint1", 1),
    32: Element("f4e2m1fn", "float4_e2m1fn", 4),
    33: Element("f8e8m0fnu", "float8_e8m0fnu", 8),
}
# A tuple and a buffer hold other shapes. An opaque value and a token hold nothing.
_CONTAINERS = (13, 34, 14, 17)
_REMEDY = "install the plugin that torch-systolic pins, or a later torch-systolic"


def module_in(module_with_config: bytes) -> Message:
    module = Message(module_with_config).message(1)
    if not module.has(3):
        raise RuntimeError(f"the PJRT plugin gave a compiled program that has no computation; {_REMEDY}")
    return module


def arrays_in(shape: Message) -> Iterator[tuple[Element, Message]]:
    """The element type and the shape of each array."""
    if (kind := shape.integer(2)) in _ELEMENTS:
        yield _ELEMENTS[kind], shape
    elif kind in _CONTAINERS:
        for part in shape.messages(4):
            yield from arrays_in(part)
    else:
        raise RuntimeError(f"a compiled program has the element type {kind}, which this version cannot read; {_REMEDY}")


def backend_config(instruction: Message, module: Message) -> str:
    """XLA keeps it in the instruction, in a payload of the instruction, or in the module's list of payloads."""
    if not instruction.has(99):
        return instruction.text(43)
    payload = instruction.message(99)
    return module.texts(22)[payload.integer(2)] if payload.has(2) else payload.text(1)
