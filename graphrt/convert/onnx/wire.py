"""Read protobuf's encoding into ONNX's messages, and leave the data of a file's large tensors on disk.

Importing protobuf takes longer than reading a small model this way. It would also copy each weight twice.
"""

import mmap
import struct
from array import array
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from graphrt.convert.onnx.messages import CLASSES, FIXED_32, FIXED_64, SIZED, VARINT, Message
from graphrt.errors import GraphrtError
from graphrt.ir.verify import MAX_OPS

MAX_MESSAGES = 4 * MAX_OPS
_LARGE = 1 << 14  # Bytes of a tensor.
_READ_AHEAD = 1 << 13
_LONG = 64  # The items of a list, from which on NumPy decodes it.
_DEEPEST = 100  # As in protobuf's own parser.
_LONGEST_HEAD = 20  # Two varints.


class Malformed(Exception):
    """The bytes are no protobuf message."""


class OnDisk(NamedTuple):
    """What a large tensor has as its `raw_data`. It can be read for as long as the file is open."""

    file: BinaryIO
    offset: int
    length: int


def parse(source: bytes | BinaryIO, size: int) -> Any:
    """The ModelProto in `source`."""
    try:
        return _Reader(source, size).message(CLASSES["ModelProto"](), 0, size, 0)
    except (IndexError, ValueError, struct.error) as error:
        raise Malformed from error


class _Reader:
    """`data` stands for all the bytes. Of a file it has only those that were needed, and none beyond `filled`."""

    def __init__(self, source: bytes | BinaryIO, size: int) -> None:
        self.file = None if isinstance(source, bytes) else source
        self.data: Any = mmap.mmap(-1, size + _LONGEST_HEAD) if self.file else source
        self.filled = 0 if self.file else size + _LONGEST_HEAD
        self.messages = 0

    def message(self, message: Message, at: int, end: int, depth: int) -> Message:
        """Add the fields between `at` and `end` to `message`. This loop is most of the time, and so calls little."""
        data, fields, found = self.data, message.FIELDS, vars(message)
        self._count(depth)
        message.origin = self, at, end
        while at < end:
            if at + _LONGEST_HEAD > self.filled:
                self._fill(at, at + _LONGEST_HEAD)
            tag, number = data[at], data[at + 1]
            if tag < 128 and number < 128 and not tag & 5:
                at += 2
            elif tag < 128 and not tag & 5 and data[at + 2] < 128:  # A number of two bytes, as most lengths are.
                number, at = number & 127 | data[at + 2] << 7, at + 3
            else:
                tag, number, at = _head(data, at)
            start = at
            if (encoding := tag & 7) != VARINT and (at := at + number) > end:
                raise Malformed
            if tag not in fields:
                if tag < 8:
                    raise Malformed
                continue
            name, kind, repeated = fields[tag]
            if encoding == VARINT:
                value = number if number < 2**63 or kind == "Q" else number - 2**64
            elif kind in CLASSES:
                value = self.message((not repeated and found.get(name)) or CLASSES[kind](), start, at, depth + 1)
            elif name == "raw_data" and number >= _LARGE:
                value = OnDisk(self.file, start, number) if self.file else memoryview(data)[start:at]
            else:
                if at > self.filled:
                    self._fill(start, at)
                value = data[start:at]
                if kind == "string":
                    value = value.decode() if value.isascii() else _text(value)
                elif kind != "bytes":
                    if encoding == SIZED:
                        found.setdefault(name, array(kind)).extend(_unpacked(value, kind))
                        continue
                    (value,) = struct.unpack("<" + kind, value)
            if not repeated:
                found[name] = value
            elif name not in found:
                found[name] = array(kind, [value]) if len(kind) == 1 else [value]
            else:
                (items := found[name]).append(value)
                if len(items) == _LONG and encoding != SIZED:
                    at = self._rest_of_list(items, tag, at, end)
        if at > end:
            raise Malformed
        return message

    def read(self, start: int, end: int) -> bytes:
        if not self.file:
            return self.data[start:end]
        self.file.seek(start)
        return self.file.read(end - start)

    def _count(self, depth: int) -> None:
        self.messages += 1
        if depth > _DEEPEST:
            raise Malformed
        if self.messages > MAX_MESSAGES:
            raise GraphrtError(f"It has more than {MAX_MESSAGES:,} nodes, values and attributes, which is the limit.")

    def _fill(self, start: int, end: int) -> None:
        start, self.filled = max(start, self.filled), end + _READ_AHEAD
        end = min(self.filled, len(self.data) - _LONGEST_HEAD)
        self.data[start:end] = self.read(start, max(start, end))  # An IndexError, if the file has shrunk.

    def _rest_of_list(self, items: Any, tag: int, at: int, end: int) -> int:
        """Add the numbers that follow under the same tag, of which a forest has millions. Returns where they end."""
        rest = np.frombuffer(self.read(at, end), np.uint8)
        if tag & 7 == VARINT:
            numbers, ends = _varints(rest)
            tags, values, ends = numbers[:-1:2], numbers[1::2], ends[1::2]
        else:
            step = 1 + items.itemsize
            rows = rest[: len(rest) // step * step].reshape(-1, step)
            tags, values, ends = rows[:, 0], rows[:, 1:], np.arange(step, len(rest) + 1, step)
        count = int(np.append(tags != tag, True).argmax())
        items.frombytes(values[:count].tobytes())
        return at + int(ends[count - 1]) if count else at


def _head(data: Any, at: int) -> tuple[int, int, int]:
    """A field's tag; its number, or else how many bytes it holds; and where those start."""
    tag, at = _varint(data, at)
    if tag & 7 in (VARINT, SIZED):
        return tag, *_varint(data, at)
    if tag & 7 not in (FIXED_32, FIXED_64):
        raise Malformed
    return tag, 4 if tag & 7 == FIXED_32 else 8, at


def _varint(data: Any, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    number = shift = 0
    while (byte := data[at]) > 127:
        number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
        if shift > 63:
            raise Malformed
    return (number | byte << shift) % 2**64, at + 1


def _varints(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the whole numbers in these bytes, as uint64, and where each ends."""
    ends = np.flatnonzero(data < 128) + 1
    places = np.append(0, ends)[:-1]
    numbers = (data[places] & 127).astype(np.uint64)
    longer = np.flatnonzero(data[places] > 127)
    for place in range(1, 10):
        if not longer.size:
            break
        digits = data[places[longer] + place]
        numbers[longer] |= (digits & 127).astype(np.uint64) << np.uint64(7 * place)
        longer = longer[digits > 127]
    return numbers, ends


def _unpacked(data: bytes, kind: str) -> Any:
    """The numbers of a list that is stored in one field."""
    if kind in "fd" or not data:
        return array(kind, data)
    if data[-1] > 127:
        raise Malformed
    if len(data) >= _LONG:
        return array(kind, _varints(np.frombuffer(data, np.uint8))[0].tobytes())
    numbers, at = array("Q"), 0
    while at < len(data):
        number, at = _varint(data, at)
        numbers.append(number)
    return array(kind, numbers.tobytes())


def _text(data: bytes) -> str | bytes:
    """As in protobuf, what is not UTF-8 stays bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
