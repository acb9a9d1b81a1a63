"""Reads protobuf's wire format, since XLA's message classes come only with all of XLA."""

from collections import defaultdict

_VARINT, _EIGHT_BYTES, _SIZED, _FOUR_BYTES = 0, 1, 2, 5


def _check_form(condition: bool) -> None:
    if not condition:
        raise RuntimeError("the PJRT plugin's reply is cut short, or is not the protobuf message that was expected")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while at < len(data) and data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        shift += 7
        at += 1
    _check_form(at < len(data) and shift < 64)
    value |= data[at] << shift
    return value - (value >> 63 << 64), at + 1


class Message:
    """A message's fields by number. One that is absent reads as its type's zero, and one of another type raises."""

    def __init__(self, data: bytes) -> None:
        self._integers: defaultdict[int, list[int]] = defaultdict(list)
        self._strings: defaultdict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            field, wire_type = key >> 3, key & 7
            _check_form(field > 0 and wire_type in (_VARINT, _EIGHT_BYTES, _SIZED, _FOUR_BYTES))
            if wire_type == _VARINT:
                value, at = _varint(data, at)
                self._integers[field].append(value)
            else:
                size, at = _varint(data, at) if wire_type == _SIZED else (8 if wire_type == _EIGHT_BYTES else 4, at)
                _check_form(0 <= size <= len(data) - at)
                self._strings[field].append(data[at : at + size])
                at += size

    def has(self, field: int) -> bool:
        return bool(self._integers.get(field) or self._strings.get(field))

    def integer(self, field: int) -> int:
        _check_form(not self._strings.get(field))
        return (self._integers[field] or [0])[-1]

    def integers(self, field: int) -> list[int]:
        values = list(self._integers[field])
        for packed in self._strings[field]:
            at = 0
            while at < len(packed):
                value, at = _varint(packed, at)
                values.append(value)
        return values

    def _sized(self, field: int) -> list[bytes]:
        _check_form(not self._integers.get(field))
        return self._strings[field]

    def texts(self, field: int) -> list[str]:
        return [data.decode(errors="replace") for data in self._sized(field)]

    def text(self, field: int) -> str:
        return (self.texts(field) or [""])[-1]

    def message(self, field: int) -> "Message":
        return Message(b"".join(self._sized(field)))

    def messages(self, field: int) -> list["Message"]:
        return [Message(data) for data in self._sized(field)]


def without_padding(data: bytes) -> bytes:
    """Cuts off the zero bytes after a message whose fields are all messages or strings. Its own may end in zeros."""
    at = 0
    while at < len(data) and data[at] != 0:
        key, at = _varint(data, at)
        size, at = _varint(data, at)
        _check_form(key & 7 == _SIZED and 0 <= size <= len(data) - at)
        at += size
    _check_form(not any(data[at:]))
    return data[:at]
