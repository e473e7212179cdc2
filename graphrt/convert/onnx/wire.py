"""Parse an ONNX file, and leave the data of its large tensors on disk.

Protobuf copies what it parses, and again what is read from a message. This way each weight is in memory once.
"""

import secrets
from typing import BinaryIO

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from graphrt.errors import GraphrtError
from graphrt.ir.verify import MAX_OPS

LEFT_ON_DISK = secrets.token_hex(16)  # No file can hold it.
"""The key of the `external_data` entry that replaces `raw_data`. Its value is "offset length", in the model's file."""

MAX_FIELDS = 3 * MAX_OPS  # Nodes, their declared types, and initializers.
_LARGE = 1 << 14  # Bytes. A smaller message is not looked into.
_DEEPEST = 100  # As in protobuf's own parser.
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"]


def parse_without_weights(file: BinaryIO, size: int) -> onnx.ModelProto:
    parts: list[bytes] = []
    fields = 0

    def copy(message: Descriptor, end: int, depth: int) -> int:
        """Add the message that ends at `end` to `parts`. Returns how many bytes that took."""
        nonlocal fields
        total = 0
        while (start := file.tell()) < end:
            tag, length = _field_head(file)
            field, offset = message.fields_by_number.get(tag >> 3), file.tell()
            fields += message is not onnx.TensorProto.DESCRIPTOR  # Each of a tensor's numbers may be a field.
            if offset + length > end or depth > _DEEPEST:
                raise DecodeError
            if fields > MAX_FIELDS:
                raise GraphrtError(f"It has more than {MAX_FIELDS:,} nodes, values and attributes, which is the limit.")
            place = len(parts)
            if length >= _LARGE and field is _RAW_DATA:
                note = onnx.StringStringEntryProto(key=LEFT_ON_DISK, value=f"{offset} {length}")
                parts.append(onnx.TensorProto(external_data=[note]).SerializeToString())
                file.seek(offset + length)
            elif length >= _LARGE and field is not None and field.message_type is not None:
                parts.append(b"")
                total += (inner := copy(field.message_type, offset + length, depth + 1))
                parts[place] = _encoded(tag) + _encoded(inner)
            else:
                file.seek(start)
                parts.append(file.read(offset + length - start))
            total += len(parts[place])
        return total

    copy(onnx.ModelProto.DESCRIPTOR, size, 0)
    return onnx.ModelProto.FromString(b"".join(parts))


def _field_head(file: BinaryIO) -> tuple[int, int]:
    """The next field's tag, and how many of its bytes are still to be read."""
    tag = _number(file)
    if (kind := tag & 7) in _FIXED_SIZES and tag >> 3:
        return tag, _FIXED_SIZES[kind]
    if kind not in (_VARINT, _SIZED) or not tag >> 3:
        raise DecodeError
    number = _number(file)
    return tag, number if kind == _SIZED else 0


def _number(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _encoded(number: int) -> bytes:
    *low, high = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(digit | 128 for digit in low), high])
