"""Host arrays that JAX can use without a copy, and that nobody can change behind its back."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

ALIGNMENT = 64  # XLA's CPU client shares a host buffer only at this alignment.


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def freeze(array: np.ndarray) -> np.ndarray:
    """Make an array that we own read-only, with all that it is a view of."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner.flags.writeable = False
        owner = owner.base
    return array


def is_frozen(array: np.ndarray) -> bool:
    """Whether neither the array nor anything it is a view of can be written to."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        if owner.flags.writeable:
            return False
        owner = owner.base
    owner = owner.obj if isinstance(owner, memoryview) else owner
    return owner is None or (isinstance(owner, bytes | mmap.mmap) and memoryview(owner).readonly)


def frozen_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return freeze(copy)
