"""Ops that look at the elements of each window of a channels-first image one by one."""

import itertools
import math
from typing import Any

import numpy as np

from graphrt.ir.facts import Fact
from graphrt.ir.lanes import rows
from graphrt.ir.sizes import product
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.layers.pool import adaptive_pool_type
from graphrt.kernels.layers.window import pad_for, place_window, pool_type, taps
from graphrt.kernels.operands import dtype_for, ints
from graphrt.kernels.table import op


def _im2col_type(x: Fact, *, kernel: tuple[int, ...], **attrs: Any) -> Fact:
    batch, channels, *windows = pool_type(x, kernel=kernel, padding="explicit", rounding="floor", **attrs).shape
    return Fact(x.dtype, (batch, product((channels, *kernel)), product(windows)))


@op(types=_im2col_type, batch=rows(0))
def im2col(x: Array, *, kernel: Ints, strides: Ints = (), pads: Ints = (), dilations: Ints = ()) -> Array:
    """The patches that a convolution sees: [batch, channels * kernel elements, windows]. `col2im` adds them up."""
    window = place_window(x.shape[2:], kernel, strides, pads, dilations)
    patches = xp.stack(list(taps(pad_for(x, window, "nchw"), window, "nchw")), axis=2)
    return patches.reshape(x.shape[0], x.shape[1] * math.prod(kernel), math.prod(window.output))


@op(types=lambda x, size: Fact("int64", adaptive_pool_type(x, size).shape), batch=rows(0))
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
