"""Convolutions, pools and resampling, on images of `c` channels and `h` by `w` pixels."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.kernels.sweep.rows import between, integers, normal, ort, row


def convolutions(c, h, w):
    def conv(x, weights, kind="conv", groups=1, **attrs):
        bias = normal(len(weights) if kind == "conv" else weights.shape[1] * groups)
        want = ort(kind.title().replace("_", ""), x, weights, bias, group=groups, **attrs)
        return row(kind, x, weights, bias, groups=groups, **attrs, want=want)

    x = normal(2, c, h, w)
    yield conv(x, normal(c + 2, c, 3, 3), pads=(1, 1, 1, 1))
    yield conv(x, normal(2 * c - 1, c, 1, 1))
    yield conv(x, normal(5, c, 3, 2), strides=(2, 1), pads=(0, 2, 1, 0), dilations=(1, 2))
    yield conv(x, normal(c, 1, 3, 3), groups=c, strides=(2, 2), pads=(1, 1, 1, 1))
    yield conv(normal(1, 2 * c, h, w), normal(6, c, 2, 3), groups=2)
    yield conv(normal(1, c, h * w), normal(c + 1, c, 5), dilations=(3,), pads=(6, 6))
    yield conv(normal(1, c, 4, h, w), normal(3, c, 2, 3, 3), strides=(1, 2, 1))
    yield conv(x, normal(c, 5, 2, 2), "conv_transpose", strides=(2, 2))
    yield conv(x, normal(c, 2, 3, 2), "conv_transpose", groups=c, strides=(1, 3), dilations=(2, 1), pads=(1, 0, 2, 1))
    yield conv(normal(1, c, w), normal(c, 3, 8), "conv_transpose", strides=(4,), pads=(2, 1), output_padding=(3,))
    signal, weights, state = normal(2, c, w), normal(c, 1, 4), normal(2, c, 3)
    joined = np.concatenate([state, signal], 2)
    yield row(
        "causal_conv", signal, weights, None, state, want=(ort("Conv", joined, weights, group=c), joined[..., -3:])
    )
    operands = x, normal(3, c, 2, 2), normal(2, 8, h - 1, w - 1), normal(3), between(0, 1, 2, 4, h - 1, w - 1)
    yield row("deform_conv", *operands, want=ort("DeformConv", *operands, opset=22))
    patches = sliding_window_view(x, (2, 3), (2, 3)).transpose(0, 1, 4, 5, 2, 3).reshape(2, 6 * c, -1)
    yield row("im2col", x, kernel=(2, 3), want=patches)
    yield row("col2im", patches, [h, w], [2, 3], want=ort("Col2Im", patches, [h, w], [2, 3]))


def pools(c, h, w):
    x, window = normal(2, c, h, w), {"strides": (2, 1), "pads": (1, 0, 1, 1)}
    largest, places = ort("MaxPool", x, kernel_shape=(3, 2), **window, outputs=2)
    yield row("max_pool", x, kernel=(3, 2), **window, want=largest)
    yield row("max_pool_indices", x, kernel=(3, 2), **window, want=places)
    dilated = {"strides": (2, 2), "dilations": (1, 2)}
    want = ort("MaxPool", x, kernel_shape=(2, 2), ceil_mode=1, **dilated)
    yield row("max_pool", x, kernel=(2, 2), rounding="ceil", **dilated, want=want)
    unpooled = np.where(np.isin(np.arange(x.size).reshape(x.shape), places), x, 0)
    yield row("max_unpool", largest, places, [h, w], kernel=(3, 2), **window, want=unpooled)
    yield row("avg_pool", x, kernel=(3, 2), **window, want=ort("AveragePool", x, kernel_shape=(3, 2), **window))
    yield row("lp_pool", x, kernel=(3, 2), p=3, **window, want=ort("LpPool", x, kernel_shape=(3, 2), p=3, **window))
    yield row("global_pool", x, mode="avg", want=lambda x: x.mean((2, 3), keepdims=True))
    yield row("global_pool", x, mode="max", want=x.max((2, 3), keepdims=True))
    halves = [slice(0, (w + 1) // 2), slice(w // 2, w)]
    means = np.stack([x[..., half].mean((2, 3), float) for half in halves], -1)
    yield row("adaptive_pool", x, [1, 2], mode="avg", want=means[:, :, None])
    best = [np.where(np.isin(range(w), range(w)[half]), x, -np.inf).reshape(2, c, -1).argmax(2) for half in halves]
    yield row("adaptive_pool_indices", x, [1, 2], want=np.stack(best, -1)[:, :, None])
    operands = x, normal(c), normal(c), normal(c), between(0.5, 2, c)
    yield row("batch_norm", *operands, want=ort("BatchNormalization", *operands))
    yield row("group_norm", *operands[:3], want=ort("InstanceNormalization", *operands[:3]))
    yield row("channel_moments", x + 1, want=lambda x: (x.mean((0, 2, 3)), x.var((0, 2, 3))))
    yield row("lrn", x, size=3, alpha=0.5, want=ort("LRN", x, size=3, alpha=0.5))


def resampling(c, h, w):
    x = normal(2, c, h, w)
    for mode in ("nearest", "linear", "cubic"):
        for size in ([2, c, 2 * h, 2 * w], [2, c, h + 3, w - 2]):
            yield row("resize", x, None, size, mode=mode, want=ort("Resize", x, None, None, size, mode=mode))
    grid = between(-1.2, 1.2, 2, w, h, 2)
    yield row("grid_sample", x, grid, want=ort("GridSample", x, grid))
    theta = normal(2, 2, 3)
    yield row("affine_grid", theta, [2, c, h, w], want=ort("AffineGrid", theta, [2, c, h, w]))
    boxes = np.hstack([between(0, 2, 5, 2), between(2.5, min(h, w) - 1, 5, 2)])
    batch = integers(0, 2, 5)
    want = ort("RoiAlign", x, boxes, batch, output_height=2, output_width=3)
    yield row("roi_align", x, boxes, batch, size=(2, 3), want=want)
    want = ort("MaxRoiPool", x, np.column_stack([batch, boxes]).astype(np.float32), pooled_shape=(2, 2))
    yield row("roi_pool", x, boxes, batch, size=(2, 2), want=want)
