"""What Python reads of a plugin's protobuf replies. One that is not understood raises."""

import pytest

from torch_systolic._host import hlo, protobuf
from torch_systolic._host.protobuf import Message
from torch_systolic.plan._hlo import Module
from torch_systolic.tpu.spmd._explain import collectives_in


def varint(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def message(*fields):
    def encoded(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        return varint(number << 3 | 2) + varint(len(value)) + value

    return b"".join(encoded(*field) for field in fields)


def program(element, *instruction_fields, payloads=()):
    """One all-reduce of six elements."""
    shape = message((2, element), (3, 6))
    computation = message((2, message((2, b"all-reduce"), (3, shape), (35, 1), *instruction_fields)), (5, 1), (6, 1))
    return message((1, message((3, computation), (6, 1), *((22, payload) for payload in payloads))))


@pytest.mark.parametrize(
    "read",
    [
        lambda: Message(b"\x0a\x05abc"),
        lambda: Message(b"\x08\x80"),
        lambda: Message(b"\x08" + b"\x80" * 10 + b"\x01"),
        lambda: Message(b"\x0b\x00\x00\x00\x00"),
        lambda: Message(b"\x00\x00"),
        lambda: Message(message((1, b"text"))).integer(1),
        lambda: Message(message((1, 7))).message(1),
        lambda: Message(message((1, 7))).text(1),
        lambda: Message(message((1, b"\x80"))).integers(1),
        lambda: protobuf.without_padding(message((1, b"plane"), (2, 7))),
        lambda: protobuf.without_padding(message((1, b"plane")) + b"\x00more"),
    ],
)
def test_a_message_that_is_cut_short_or_has_other_types_raises(read):
    with pytest.raises(RuntimeError, match="cut short, or is not the protobuf message"):
        read()


def test_a_program_with_no_computation_is_not_taken_for_one_with_no_collectives():
    with pytest.raises(RuntimeError, match="no computation"):
        hlo.module_in(message((2, b"")))


def test_narrow_elements_are_counted_and_unknown_ones_raise():
    assert list(collectives_in(hlo.module_in(program(21)))) == [("all-reduce", 3)]
    assert [(one.torch_type, one.bytes) for one in Module(program(21)).entry.root.results] == [("int4[6]", 3)]
    for read in (Module, lambda reply: list(collectives_in(hlo.module_in(reply)))):
        with pytest.raises(RuntimeError, match="the element type 99"):
            read(program(99))


def test_cycles_are_found_in_each_place_that_xla_may_keep_them():
    config = b'{"estimated_cycles":"12"}'
    forms = [
        program(11, (43, config)),
        program(11, (99, message((1, config)))),
        program(11, (99, message((2, 0))), payloads=[config, b""]),
    ]
    assert [Module(form).entry.root.cycles for form in forms] == [12, 12, 12]
