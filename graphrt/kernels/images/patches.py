"""Ops that look at the elements of each window of a channels-first image one by one."""

import itertools
import math

import numpy as np

from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.layers.window import pad_for, place_window, taps
from graphrt.kernels.operands import dtype_for, ints
from graphrt.kernels.table import op


@op
def im2col(x: Array, *, kernel: Ints, strides: Ints = (), pads: Ints = (), dilations: Ints = ()) -> Array:
    """The patches that a convolution sees: [batch, channels * kernel elements, windows]. `col2im` adds them up."""
    window = place_window(x.shape[2:], kernel, strides, pads, dilations)
    patches = xp.stack(list(taps(pad_for(x, window, "nchw"), window, "nchw")), axis=2)
    return patches.reshape(x.shape[0], x.shape[1] * math.prod(kernel), math.prod(window.output))


@op
def adaptive_pool_indices(x: Array, size: Static) -> Array:
    """Where `adaptive_pool` finds each maximum: a flat index within its channel."""
    places = np.arange(math.prod(x.shape[2:]), dtype=dtype_for("int64")).reshape(x.shape[2:])
    spans = [
        [slice(i * n // cells, -(-(i + 1) * n // cells)) for i in range(cells)]
        for n, cells in zip(x.shape[2:], ints(size), strict=True)
    ]
    found = [
        xp.take(places[cell].ravel(), x[:, :, *cell].reshape(*x.shape[:2], -1).argmax(2))
        for cell in itertools.product(*spans)
    ]
    return xp.stack(found, axis=2).reshape(*x.shape[:2], *ints(size))
