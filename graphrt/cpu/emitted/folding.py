"""What surrounds the compiled executor's layers: changes of layout, activations, and the work on weights."""

from typing import Any

import numpy as np

from graphrt import native
from graphrt.kernels.arrays import ON_NUMPY, nn, xp
from graphrt.kernels.base import Array
from graphrt.kernels.elementwise import unary
from graphrt.kernels.elementwise.arithmetic import clip
from graphrt.kernels.table import op

ACTIVATIONS: dict[str, Any] = {
    "": lambda y, alpha, beta: y,
    "relu": lambda y, alpha, beta: unary.relu(y),
    "clip": lambda y, alpha, beta: clip(y, xp.asarray(alpha), xp.asarray(beta)),
    "leaky_relu": lambda y, alpha, beta: unary.leaky_relu(y, alpha=alpha),
    "hard_swish": lambda y, alpha, beta: unary.hard_swish(y, alpha=alpha, beta=beta),
    "silu": lambda y, alpha, beta: nn.silu(y),
    "gelu": lambda y, alpha, beta: unary.gelu(y),
    "gelu_tanh": lambda y, alpha, beta: unary.gelu(y, approximate=True),
}


@op(folds=True)
def _channels_last(x: Array, *, before: int = 0, after: int = 0) -> Array:
    """Add dims of size 1 `before` and `after` those of `x`, then move axis 1 to the end."""
    return xp.moveaxis(x.reshape((1,) * before + x.shape + (1,) * after), 1, -1)


@op(folds=True)
def _channels_first(x: Array) -> Array:
    return xp.moveaxis(x, -1, 1)


@op(folds=True)
def _per_channel(x: Array, *, channels: int) -> Array:
    """One number, or one for each channel, as a vector."""
    return xp.broadcast_to(x.reshape(-1), (channels,))


@op(folds=True)
def _fold_norm(scale: Array, shift: Array, mean: Array, variance: Array, *, epsilon: float) -> tuple[Array, Array]:
    """The factor and the term that stand for a batch norm."""
    factor = scale / xp.sqrt(variance + np.float32(epsilon))
    return factor, shift - mean * factor


@op
def _pack(w: Array, factors: Array | None = None, *, groups: int, transposed: bool, half: bool) -> Array:
    """A layer's weights as its handler reads them. It is empty, and the handler packs them, unless this runs ahead."""
    fits = w.size and w.ndim <= 5 and groups > 0 and len(w) % groups == 0
    if not (fits and ON_NUMPY.get() and hasattr(native.kernels, "pack_filter")):
        return xp.zeros(0, np.float32)
    w = w.T if transposed else w
    grouped = w.reshape(groups, -1, w.shape[1], *[1] * (5 - w.ndim), *w.shape[2:])
    return native.kernels.pack_filter(np.require(grouped, None, "A"), None if factors is None else factors.copy(), half)
