"""Round arrays to integer codes."""

from typing import Any

import numpy as np

BLOCK = 32
_TINY = 1e-30  # The scale of weights that are all zero.
_SHRINKS = (1.0, 0.95, 0.9)  # A block often does better with finer steps that leave its extremes a little outside.


def symmetric(weights: np.ndarray, axis: int, at_least: Any = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """int8 codes from -127 to 127, and a scale for each position of `axis`."""
    others = tuple(n for n in range(weights.ndim) if n != axis)
    scales = np.maximum(np.abs(weights).max(others) / 127, np.maximum(at_least, _TINY)).astype(np.float32)
    codes = np.rint(weights / np.expand_dims(scales, others))
    return np.ascontiguousarray(codes, np.int8), scales


def scales_without_saturation(rows: np.ndarray) -> np.ndarray:
    """For each row of a product's weights, a scale under which the codes of two neighbours add up to at most 128.

    An x86 CPU without VNNI adds the products of two neighbours in 16 bits, and onnxruntime lets that sum saturate.
    """
    pairs = np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)]).reshape(len(rows), -1, 2)
    return np.abs(pairs[..., 0] + pairs[..., 1]).max(-1) / 127


def activation_range(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the uint8 zero point that cover this range, and 0."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = (high - low) / 255 if high - low > _TINY else 1.0
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def in_blocks(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows as blocks of 4-bit codes: (codes, scales, zero points), laid out as MatMulNBits takes them."""
    rows, columns = matrix.shape
    blocks = np.pad(matrix, [(0, 0), (0, -columns % BLOCK)]).reshape(rows, -1, BLOCK)
    low, high = blocks.min(-1, keepdims=True, initial=0), blocks.max(-1, keepdims=True, initial=0)
    best: list[np.ndarray] = []
    for shrink in _SHRINKS:
        scales = np.maximum((high - low) * np.float32(shrink / 15), np.float32(_TINY))
        zeros = np.clip(np.rint(-low * np.float32(shrink) / scales), 0, 15)
        codes = np.clip(np.rint(blocks / scales) + zeros, 0, 15)
        errors = np.square((codes - zeros) * scales - blocks).sum(-1, keepdims=True)
        found = [errors, codes.astype(np.uint8), scales, zeros.astype(np.uint8)]
        best = [np.where(errors < best[0], new, old) for new, old in zip(found, best, strict=True)] if best else found
    _, codes, scales, zeros = best
    return _paired(codes), scales[..., 0], _paired(zeros[..., 0])


def _paired(codes: np.ndarray) -> np.ndarray:
    """Two codes in each byte along the last axis, the first in the low half."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)
