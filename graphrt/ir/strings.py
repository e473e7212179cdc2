"""Tensors of strings. In memory they are object arrays of `str`.

As bytes they are each string's length, in 32 bits, and then all their UTF-8.
"""

import itertools
import math
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError

STRING = np.dtype(object)


def holds_text(value: Any) -> bool:
    """Whether `value` is a tensor of strings, a map, or a list that has either. No device can hold those."""
    if type(value) is list:
        return any(map(holds_text, value))
    return type(value) is dict or (type(value) is np.ndarray and value.dtype == STRING)


def strings(items: Any, shape: Any = -1) -> np.ndarray:
    """A flat sequence of `str` as a tensor."""
    return np.array(items, STRING).reshape(shape)


def as_strings(value: Any) -> np.ndarray:
    """Nested lists or an array, of `str` or of UTF-8 `bytes`, as a tensor."""
    array = np.asarray(value, STRING)
    if set(map(type, items := array.ravel().tolist())) <= {str}:
        return array
    for item in items:
        if not isinstance(item, str | bytes):
            raise GraphrtError(f"It holds {item!r:.40}, of type {type(item).__name__}, where a string is expected.")
    return strings([_text(item) if isinstance(item, bytes) else str(item) for item in items], array.shape)


def to_bytes(array: np.ndarray) -> bytes:
    try:
        encoded = [item.encode() for item in as_strings(array).flat]
    except UnicodeError as error:
        raise GraphrtError(f"A string is not valid Unicode: {error}.") from error
    return np.array(list(map(len, encoded)), "<u4").tobytes() + b"".join(encoded)


def from_bytes(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """The read-only tensor."""
    count = math.prod(shape)
    lengths = np.frombuffer(data, "<u4", min(count, len(data) // 4)).tolist()
    if 4 * count + sum(lengths) != len(data):
        raise GraphrtError(
            f"A constant of {count:,} strings holds {len(data):,} bytes, which their lengths do not fit."
        )
    spans = itertools.pairwise(itertools.accumulate(lengths, initial=4 * count))
    array = strings([_text(data[start:end]) for start, end in spans], shape)
    array.setflags(write=False)
    return array


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError as error:
        raise GraphrtError(f"The string {data!r:.40} is not UTF-8.") from error
