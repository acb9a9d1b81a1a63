"""Reads protobuf's wire format, since XLA's message classes come only with all of XLA."""

from collections import defaultdict


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        shift += 7
        at += 1
    value |= data[at] << shift
    return value - (value >> 63 << 64), at + 1


class Message:
    """A message's fields by number. One that is absent reads as its type's zero."""

    def __init__(self, data: bytes) -> None:
        self._integers: defaultdict[int, list[int]] = defaultdict(list)
        self._strings: defaultdict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            field, wire_type = key >> 3, key & 7
            if wire_type == 0:
                value, at = _varint(data, at)
                self._integers[field].append(value)
            else:
                size, at = _varint(data, at) if wire_type == 2 else (8 if wire_type == 1 else 4, at)
                self._strings[field].append(data[at : at + size])
                at += size

    def integer(self, field: int) -> int:
        return (self._integers[field] or [0])[-1]

    def integers(self, field: int) -> list[int]:
        values = list(self._integers[field])
        for packed in self._strings[field]:
            at = 0
            while at < len(packed):
                value, at = _varint(packed, at)
                values.append(value)
        return values

    def texts(self, field: int) -> list[str]:
        return [data.decode(errors="replace") for data in self._strings[field]]

    def text(self, field: int) -> str:
        return (self.texts(field) or [""])[-1]

    def message(self, field: int) -> "Message":
        return Message(b"".join(self._strings[field]))

    def messages(self, field: int) -> list["Message"]:
        return [Message(data) for data in self._strings[field]]


def without_padding(data: bytes) -> bytes:
    """Cuts off the zero bytes after a message whose fields are all messages or strings. Its own may end in zeros."""
    at = 0
    while at < len(data) and data[at] != 0:
        size, at = _varint(data, _varint(data, at)[1])
        at += size
    return data[:at]
