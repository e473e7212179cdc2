"""Round a matrix to blocks of 4-bit codes."""

from typing import NamedTuple

import numpy as np

from graphrt.edit.quantizing.codes import TINY

BLOCK = 32
SAFE_ERROR = 0.5
"""The largest `own_error` in 4 bits. Trained weights have about 0.1."""
_SHRINKS = (1.0, 0.95, 0.9, 0.85)  # A block often does better with finer steps that leave its extremes outside.
_DAMPING = 0.05  # Of the inputs' mean square. It stands for the inputs that the samples did not show.
_PANEL = 32  # So many columns pass their errors on in one product.


class Blocks(NamedTuple):
    """Arrays of [rows, blocks, BLOCK or 1]."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    columns: int

    def restored(self) -> np.ndarray:
        floats = (self.codes.astype(np.float32) - self.zeros) * self.scales
        return floats.reshape(len(floats), -1)[:, : self.columns]

    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The codes, scales and zero points, laid out as MatMulNBits takes them."""
        return _paired(self.codes), self.scales[..., 0], _paired(self.zeros[..., 0])


def in_blocks(matrix: np.ndarray, moments: np.ndarray | None = None) -> Blocks:
    """`matrix` is [outputs, inputs]. With `moments`, the sum of x xᵀ over inputs x, it is the results' error."""
    rows, columns = matrix.shape
    padding = (0, -columns % BLOCK)
    blocks = np.pad(matrix, [(0, 0), padding]).reshape(rows, -1, BLOCK)
    if moments is None:
        scales, zeros = _best_steps(blocks, np.ones(blocks.shape[1:], np.float32))
        codes = np.clip(np.rint(blocks / scales) + zeros, 0, 15)
    else:
        moments = np.pad(moments.astype(np.float64), padding) / max(moments.diagonal().mean(), TINY)
        moments[np.diag_indices_from(moments)] += _DAMPING
        scales, zeros = _best_steps(blocks, moments.diagonal().astype(np.float32).reshape(-1, BLOCK))
        codes = _compensated(blocks.reshape(rows, -1), scales[..., 0], zeros[..., 0], moments).reshape(blocks.shape)
    return Blocks(codes.astype(np.uint8), scales, zeros.astype(np.uint8), columns)


def _best_steps(blocks: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each block, the scale and the zero point with the least weighted error."""
    low, high = blocks.min(-1, keepdims=True, initial=0), blocks.max(-1, keepdims=True, initial=0)
    best: list[np.ndarray] = []
    for shrink in _SHRINKS:
        scales = np.maximum((high - low) * np.float32(shrink / 15), np.float32(TINY))
        zeros = np.clip(np.rint(-low * np.float32(shrink) / scales), 0, 15)
        exact = blocks / scales
        misses = np.clip(np.rint(exact), -zeros, 15 - zeros) - exact
        errors = np.einsum("rbk,bk->rb", np.square(misses, out=misses), importance)[..., None] * shrink**2
        found = [errors, scales, zeros]
        best = [np.where(errors < best[0], new, old) for new, old in zip(found, best, strict=True)] if best else found
    return best[1], best[2]


def _compensated(matrix: np.ndarray, scales: np.ndarray, zeros: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Round column by column, the largest input first, and let the later columns make up for each one's error.

    This is the method of GPTQ (Frantar and others, 2022). With moments = L Lᵀ, the results' squared error is that of
    (errors @ L), whose column j has only the errors from j on. So, going from the last column to the first, each is
    rounded towards what cancels those of the others.
    """
    order = np.argsort(moments.diagonal(), kind="stable")
    factor = np.linalg.cholesky(moments[np.ix_(order, order)])
    shares = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    exact, scales, zeros = matrix.T[order], np.ascontiguousarray(scales.T), np.ascontiguousarray(zeros.T)
    errors, codes = np.zeros(exact.shape, np.float32), np.empty(exact.shape, np.float32)
    for end in range(len(order), 0, -_PANEL):
        start = max(end - _PANEL, 0)
        targets = exact[start:end] + shares[start:end, end:] @ errors[end:]
        for j in range(end - 1, start - 1, -1):
            scale, zero = scales[order[j] // BLOCK], zeros[order[j] // BLOCK]
            target = targets[j - start] + shares[j, j + 1 : end] @ errors[j + 1 : end]
            codes[order[j]] = code = np.minimum(np.maximum(np.rint(target / scale) + zero, 0), 15)
            errors[j] = exact[j] - (code - zero) * scale
    return codes.T


def _paired(codes: np.ndarray) -> np.ndarray:
    """Two codes in each byte along the last axis, the first in the low half."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)
