"""Host arrays that JAX can use without a copy, and that nobody can change behind its back."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

ALIGNMENT = 64  # XLA's CPU client shares a host buffer only at this alignment.

_FROZEN: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # The owners of memory, by id.


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def freeze(array: np.ndarray) -> np.ndarray:
    """Make an array that we own, and of which nobody else has a view, read-only with all that it is a view of."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner.flags.writeable = False
        owner = owner.base
    owner.flags.writeable = False
    if owner.base is None:
        vouch_for(owner)
    return array


def vouch_for(owner: np.ndarray) -> np.ndarray:
    """Declare that nobody else can change the memory under this read-only array, which is no view of another."""
    _FROZEN[id(owner)] = owner
    return owner


def is_frozen(array: np.ndarray) -> bool:
    """Whether the data can never change: it came through `freeze` or `vouch_for`, or lies in a `bytes`.

    Being read-only is not enough. A mapped file can be rewritten, and a caller may unlock it or have other views.
    """
    while not array.flags.writeable:
        if not isinstance(array.base, np.ndarray):
            return type(array.base) is bytes or _FROZEN.get(id(array)) is array
        array = array.base
    return False


def frozen_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return freeze(copy)
