"""Parse an ONNX file, and leave the data of its large tensors on disk.

Protobuf copies what it parses, and again what is read from a message. This way each weight is in memory once.
"""

import os
from typing import Any, BinaryIO

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from graphrt.convert.onnx.messages import CLASSES
from graphrt.errors import GraphrtError
from graphrt.ir.verify import MAX_OPS

LEFT_ON_DISK = os.urandom(16).hex()  # No file can hold it.
"""The key of the `external_data` entry that replaces `raw_data`. Its value is "offset length", in the model's file."""

MAX_FIELDS = 3 * MAX_OPS  # Nodes, their declared types, and initializers.
_LARGE = 1 << 14  # Bytes. A smaller message is not looked into.
_DEEPEST = 100  # As in protobuf's own parser.
_LONGEST_HEAD = 20  # Two varints.
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_RAW_DATA = CLASSES["TensorProto"].DESCRIPTOR.fields_by_name["raw_data"]
_ATTRIBUTE = CLASSES["AttributeProto"].DESCRIPTOR
_LISTS = [_ATTRIBUTE.fields_by_name[name].number for name in ("floats", "ints", "strings")]


def parse_without_weights(file: BinaryIO, size: int) -> Any:
    parts: list[bytes] = []
    fields = 0

    def read(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    def copy(message: Descriptor, start: int, end: int, depth: int) -> int:
        """Add the message between `start` and `end` to `parts`. Returns how many bytes that took."""
        nonlocal fields
        first, position = len(parts), start  # What lies between `start` and `position` is copied as it is.
        while position < end:
            tag, head, length = _field_head(read(position, position + _LONGEST_HEAD))
            if message is _ATTRIBUTE and tag >> 3 in _LISTS:  # A forest has millions of items, and they hide no tensor.
                break
            fields += message is not _RAW_DATA.containing_type  # Each of a tensor's numbers may be a field.
            before, offset, position = position, position + head, position + head + length
            if position > end or depth > _DEEPEST:
                raise DecodeError
            if fields > MAX_FIELDS:
                raise GraphrtError(f"It has more than {MAX_FIELDS:,} nodes, values and attributes, which is the limit.")
            field = message.fields_by_number.get(tag >> 3) if length >= _LARGE else None
            if field is _RAW_DATA:
                note = CLASSES["TensorProto"](external_data=[{"key": LEFT_ON_DISK, "value": f"{offset} {length}"}])
                parts.extend((read(start, before), note.SerializeToString()))
                start = position
            elif field is not None and field.message_type is not None:
                parts.extend((read(start, before), b""))
                place, start = len(parts) - 1, position
                parts[place] = _encoded(tag) + _encoded(copy(field.message_type, offset, position, depth + 1))
        parts.append(read(start, end))
        return sum(map(len, parts[first:]))

    copy(CLASSES["ModelProto"].DESCRIPTOR, 0, size, 0)
    whole, parts = b"".join(parts), []  # `copy` refers to itself, so the list would outlive this call.
    return CLASSES["ModelProto"].FromString(whole)


def _field_head(data: bytes) -> tuple[int, int, int]:
    """The tag of the field that `data` starts with, the size of its head, and how many bytes follow that."""
    tag, size = _number(data, 0)
    if (kind := tag & 7) in _FIXED_SIZES and tag >> 3:
        return tag, size, _FIXED_SIZES[kind]
    if kind not in (_VARINT, _SIZED) or not tag >> 3:
        raise DecodeError
    number, size = _number(data, size)
    return tag, size, number if kind == _SIZED else 0


def _number(data: bytes, position: int) -> tuple[int, int]:
    """The varint at `position`, and where it ends."""
    number = shift = 0
    for byte in data[position : position + _LONGEST_HEAD // 2]:
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return number, position + shift // 7
    raise DecodeError


def _encoded(number: int) -> bytes:
    *low, high = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(digit | 128 for digit in low), high])
