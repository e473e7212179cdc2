"""The functions of jax.random, on NumPy. A key is its data, uint32[2], and draws what JAX's threefry2x32 key draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.ir import limits
from graphrt.kernels.arrays.special import erf_inv

__all__ = ["categorical", "fold_in", "key", "normal", "uniform"]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 0xFFFFFFFF


def key(seed: int) -> np.ndarray:
    return np.array([seed >> 32 & _WORD, seed & _WORD], np.uint32)


def fold_in(key: np.ndarray, n: Any) -> np.ndarray:
    """Another key, which depends on the low 32 bits of the integer `n`."""
    return np.concatenate(_threefry(key, np.zeros(1, np.uint32), np.array([int(n) & _WORD], np.uint32)))


def uniform(key: np.ndarray, shape: Sequence[int], dtype: Any, minval: Any, maxval: Any) -> np.ndarray:
    """Random bits become the fraction of a float from 1 to 2."""
    dtype, digits = np.dtype(dtype), limits(dtype).nmant
    width, word = 8 if digits < 8 else 8 * dtype.itemsize, np.dtype(f"u{dtype.itemsize}")
    one, low, high = (np.array(number, dtype) for number in (1, minval, maxval))
    fractions = (_bits(key, math.prod(shape), width).astype(word) >> width - digits | one.view(word)).view(dtype) - one
    return np.maximum(low, fractions * (high - low) + low).reshape(shape)


def normal(key: np.ndarray, shape: Sequence[int], dtype: Any) -> np.ndarray:
    return math.sqrt(2) * erf_inv(uniform(key, shape, dtype, np.nextafter(np.array(-1, dtype), 0), 1))


def categorical(key: np.ndarray, logits: np.ndarray, *, shape: Sequence[int]) -> np.ndarray:
    """The class, along the last axis, whose logit is largest once Gumbel noise is added."""
    drawn = uniform(key, (*shape, logits.shape[-1]), logits.dtype, np.finfo(logits.dtype).tiny, 1)
    return (logits - np.log(-np.log(drawn))).argmax(-1)


def _bits(key: np.ndarray, count: int, width: int) -> np.ndarray:
    """Element i comes from encrypting the number i."""
    places = np.arange(count, dtype=np.uint64)
    high, low = _threefry(key, (places >> 32).astype(np.uint32), places.astype(np.uint32))
    return high.astype(np.uint64) << 32 | low if width == 64 else (high ^ low).astype(f"u{width // 8}")


def _threefry(key: np.ndarray, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Threefry-2x32 cipher of Salmon and others (2011), with 20 rounds."""
    first, second = key.tolist()
    words = first, second, first ^ second ^ _PARITY
    left, right = left + first, right + second
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            left += right
            carried = right >> 32 - rotation
            right <<= rotation
            right |= carried
            right ^= left
        left += words[block % 3]
        right += words[(block + 1) % 3] + block & _WORD
    return left, right
