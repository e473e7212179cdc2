"""3x3 convolution by Winograd's F(4x4, 3x3): 36 products for a 4x4 tile of outputs, in place of 144.

Tiles and weights are evaluated as polynomials at six points, multiplied there, and interpolated back. The rounding
error is a few times that of a direct sum. An infinity or NaN in the input reaches every output of its tiles.
"""

from typing import Any

import numpy as np
from jax import lax

from graphrt.kernels.base import Array
from graphrt.kernels.cpu.fence import fence
from graphrt.kernels.cpu.xla import product, total

TILE = 4
_SPAN = TILE + 2
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # And infinity. The textbook's 0, ±1, ±2 lose several times more.


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(_SPAN)).T.astype(np.float32)
_WEIGHT: Any = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)
_OUTPUT: Any = _evaluation(TILE).T.astype(np.float32)


def transform_weights(w: Array) -> Array:
    """[3, 3, in, out] -> [36, in, out]."""
    return product("pk,kio->pio", _WEIGHT, w.reshape(9, *w.shape[2:]))


def convolve(padded: Array, weights: Array) -> Array:
    """[batch, 4 * rows + 2, 4 * columns + 2, in] -> [batch, 4 * rows, 4 * columns, out]."""
    batch, rows, columns = padded.shape[0], padded.shape[1] // TILE, padded.shape[2] // TILE
    products = product("pti,pio->pto", _transform_tiles(padded, _INPUT), weights, batched=True)
    products = products.reshape(_SPAN, _SPAN, batch, rows, columns, 1, -1)
    across = fence(total(_OUTPUT[:, j, None] * products[:, j] for j in range(_SPAN)))
    across = across.reshape(_SPAN, batch, rows, 1, columns * TILE, -1)
    down = fence(total(_OUTPUT[:, i, None, None] * across[i] for i in range(_SPAN)))
    return down.reshape(batch, rows * TILE, columns * TILE, -1)


def weight_gradient(padded: Array, cotangent: Array) -> Array:
    """The gradient of `convolve` for its transformed weights. `restore_weights` turns it into that for 3x3 ones."""
    return product("pti,pto->pio", _transform_tiles(padded, _INPUT), _transform_tiles(cotangent, _OUTPUT.T))


def restore_weights(gradient: Array) -> Array:
    """The transpose of `transform_weights`."""
    return product("kp,pio->kio", _WEIGHT.T, gradient).reshape(3, 3, *gradient.shape[1:])


def _transform_tiles(x: Array, matrix: np.ndarray) -> Array:
    """Multiply each tile by `matrix` from both sides. Gives [36, tiles, channels]."""
    size = matrix.shape[1]

    def along(x: Array, axis: int) -> Array:
        """The result gets a new axis of 6, just before the batch."""
        lines = [lax.slice_in_dim(x, i, x.shape[axis] - size + i + 1, TILE, axis) for i in range(size)]
        return fence(total(matrix[:, i].reshape(-1, 1, 1, 1, 1) * lines[i][..., None, :, :, :, :] for i in range(size)))

    return along(along(x, 1), 3).reshape(_SPAN**2, -1, x.shape[-1])
