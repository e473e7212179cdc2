"""Rules for products, convolutions, pools, norms, attention and recurrent layers."""

import functools
from typing import Any

import numpy as np

from graphrt.ir.facts import Fact, Shape, broadcast, dim, open_dims, rule, single, widened, with_dim
from graphrt.ir.sizes import Size, derived, plus, product, quotient, stretched
from graphrt.kernels.layers.window import channel_axis, in_layout, per_axis, place_window
from graphrt.passes.types.rearranging import common_dtype, sizes_in


@rule()
def matmul(a: Fact, b: Fact, *, transpose_a: bool = False, transpose_b: bool = False) -> Fact:
    dtype = a.dtype or b.dtype
    if not a.shape or not b.shape:
        return Fact(dtype)
    rows = (a.shape[-2 + transpose_a],) if len(a.shape) > 1 else ()
    columns = (b.shape[-1 - transpose_b],) if len(b.shape) > 1 else ()
    return Fact(dtype, broadcast(a.shape[:-2], b.shape[:-2]) + rows + columns)


@rule()
def einsum(*operands: Fact, equation: str) -> Fact:
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Size] = {}
    batch: Shape = ()
    for term, x in zip(left.split(","), operands, strict=True):
        before, dots, after = term.partition(".")
        end = len(x.shape or ()) - len(after)
        dims = (None,) * len(before + after) if x.shape is None else x.shape[: len(before)] + x.shape[end:]
        for letter, n in zip(before + after, dims, strict=True):
            sizes[letter] = stretched(sizes.get(letter, 1), n)
        if dots:
            batch = broadcast(batch, x.shape and x.shape[len(before) : end])
    if not arrow:
        right = "." + "".join(sorted(letter for letter in sizes if left.count(letter) == 1))
    if "." in right and batch is None:
        return Fact(common_dtype(operands))
    return Fact(common_dtype(operands), tuple(n for c in right for n in (batch if c == "." else [sizes[c]])))


def _parts(x: Fact, layout: Any, rank: int) -> tuple[Size, Size, tuple[Size, ...]]:
    """The batch, the channels and the spatial dims. `rank` stands in if that of `x` is open."""
    shape = x.shape or (None,) * rank
    return (shape[0], shape[1], shape[2:]) if layout == "nchw" else (shape[0], shape[-1], shape[1:-1])


def _windows(
    sizes: Shape, kernel: Shape, strides: Any, pads: Any, dilations: Any, padding: Any, rounding: Any = "floor"
) -> list[Size]:
    rank = len(sizes)
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads = per_axis(pads, 2 * rank, "pads", 0)
    axes = zip(sizes, kernel, strides, pads[:rank], pads[rank:], dilations, strict=True)
    return [_window_count(*axis, padding, rounding) for axis in axes]


@functools.lru_cache(1024)
def _window_count(n: Size, width: Size, stride: int, before: int, after: int, dilation: int, *how: Any) -> Size:
    if type(width) is not int:
        return None
    if type(n) is int:
        return place_window((n,), (width,), (stride,), (before, after), (dilation,), *how).output[0]
    lost = (width - 1) * dilation - before - after
    if stride == 1 and (how[0] != "explicit" or (lost == 0 and min(before, after) >= 0)):
        return n
    return derived("windows", n, width, stride, before, after, dilation, *how)


@rule()
def conv(x: Fact, w: Fact, bias: Fact | None, *, layout: Any, groups: int, **window: Any) -> Fact:
    dtype = x.dtype or w.dtype
    dtype = dtype if bias is None or bias.dtype == dtype else None
    if not (rank := len(w.shape or x.shape or ())):
        return Fact(dtype)
    (batch, _, sizes), weights = _parts(x, layout, rank), w.shape or (None,) * rank
    return Fact(dtype, in_layout(batch, weights[0], _windows(sizes, weights[2:], **window), layout))


@rule()
def integer_conv(x: Fact, w: Fact, *_: Any, **attrs: Any) -> Fact:
    return Fact("int32", conv(x, w, None, layout="nchw", **attrs).shape)


@rule()
def deform_conv(
    x: Fact, w: Fact, offset: Fact, bias: Fact | None, mask: Any, *, offset_groups: int, **attrs: Any
) -> Fact:
    return conv(x, w, bias, layout="nchw", padding="explicit", **attrs)


@rule()
def conv_transpose(x: Fact, w: Fact, bias: Fact | None, size: Fact | None, *, layout: Any, **attrs: Any) -> Fact:
    dtype = x.dtype or w.dtype
    dtype = dtype if bias is None or bias.dtype == dtype else None
    if not (rank := len(w.shape or x.shape or ())):
        return Fact(dtype)
    (batch, _, sizes), weights, count = _parts(x, layout, rank), w.shape or (None,) * rank, rank - 2
    strides, dilations = (per_axis(attrs[name], count, name) for name in ("strides", "dilations"))
    pads, extra = per_axis(attrs["pads"], 2 * count, "pads", 0), per_axis(attrs["output_padding"], count, "", 0)
    dims: list[Size] = []
    for axis, (n, width) in enumerate(zip(sizes, weights[2:], strict=True)):
        if size is not None or type(width) is not int or n == 0:
            dims.append(None if size is None or n == 0 else (sizes_in(size) or (None,) * count)[axis - count])
            continue
        more = (width - 1) * dilations[axis] + 1 + extra[axis] - strides[axis]
        more = more - pads[axis] - pads[axis + count] if attrs["padding"] == "explicit" else min(more, 0)
        grown = plus(product((n, strides[axis])), more)
        dims.append(max(grown, 0) if type(grown) is int else grown if more == 0 else derived("grown", grown))
    return Fact(dtype, in_layout(batch, product((weights[1], attrs["groups"])), dims, layout))


@rule()
def causal_conv(x: Fact, w: Fact, bias: Fact | None, state: Fact | None, *, dilation: int) -> tuple[Fact, Fact]:
    batch, channels, time = x.shape or (None,) * 3
    history = (width - 1) * dilation if type(width := dim(w, 2)) is int else None
    return Fact(x.dtype, (batch, channels if channels == dim(w, 0) else None, time)), Fact(
        x.dtype, (batch, channels, history)
    )


@rule("max_pool", "avg_pool", "lp_pool")
def pool(x: Fact, *, kernel: Any, layout: Any = "nchw", **attrs: Any) -> Fact:
    batch, channels, sizes = _parts(x, layout, len(kernel) + 2)
    window = (attrs[name] for name in ("strides", "pads", "dilations", "padding", "rounding"))
    return Fact(x.dtype, in_layout(batch, channels, _windows(sizes, kernel, *window), layout))


@rule()
def max_pool_indices(x: Fact, **attrs: Any) -> Fact:
    return Fact("int64", pool(x, **attrs).shape)


@rule()
def global_pool(x: Fact, *, layout: Any, **_: Any) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    batch, channels, sizes = _parts(x, layout, 0)
    return Fact(x.dtype, in_layout(batch, channels, (1,) * len(sizes), layout))


@rule()
def adaptive_pool(x: Fact, size: Fact, *, layout: Any = "nchw", **_: Any) -> Fact:
    if not (cells := sizes_in(size)):
        return Fact(x.dtype, open_dims(x.shape))
    batch, channels = _parts(x, layout, len(cells) + 2)[:2]
    return Fact(x.dtype, in_layout(batch, channels, cells, layout))


@rule()
def adaptive_pool_indices(x: Fact, size: Fact) -> Fact:
    return Fact("int64", adaptive_pool(x, size).shape)


@rule()
def resize(x: Fact, scales: Fact | None, sizes: Fact | None, roi: Any, *, axes: Any, layout: Any, **attrs: Any) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    rank, dims = len(x.shape), list(x.shape)
    order = list(range(rank)) if layout == "nchw" else [0, rank - 1, *range(1, rank - 1)]
    chosen = order if axes is None else [order[axis] for axis in axes]
    new: Shape = None
    if sizes is not None and sizes.count != 0:
        new = sizes_in(sizes) if attrs["aspect"] == "stretch" else None
    elif scales is not None and scales.numbers:
        new = [_scaled(x.shape[axis], scale) for axis, scale in zip(chosen, scales.numbers, strict=True)]
    for axis, n in zip(chosen, new or (None,) * len(chosen), strict=True):
        dims[axis] = n
    return Fact(x.dtype, tuple(dims))


def _scaled(n: Size, scale: float) -> Size:
    if type(n) is int:
        return int(np.float32(n) * np.float32(scale))
    return n if scale == 1 else derived("scaled", n, scale)


@rule()
def batch_norm(x: Fact, *vectors: Fact | None, layout: Any, **_: Any) -> Fact:
    shape = x.shape
    for vector in filter(None, vectors):
        if shape and vector.shape is not None and len(vector.shape) == 1:
            at = channel_axis(len(shape), layout)
            if shape[at] != vector.shape[0]:
                shape = with_dim(shape, at, stretched(shape[at], vector.shape[0]))
        else:
            shape = broadcast(shape, vector.shape)
    return Fact(x.dtype, shape)


@rule()
def channel_moments(x: Fact, *, layout: Any) -> list[Fact]:
    return [Fact(widened(x.dtype), (x.shape[channel_axis(len(x.shape), layout)] if x.shape else None,))] * 2


@rule("layer_norm", "rms_norm")
def layer_norm(x: Fact, *weights: Fact | None, axis: int, **_: Any) -> list[Fact]:
    if x.shape is None:
        return [Fact(x.dtype), *[Fact(widened(x.dtype))] * 2]
    shape, axis = x.shape, range(len(x.shape))[axis]
    for weight in filter(None, weights):
        if axis < len(x.shape) - 1 and len(weight.shape or ()) == 1:  # It may be flat, with a value for each element.
            if product(x.shape[axis:]) != weight.shape[0] and (type(x.shape[-1]) is not int or x.shape[-1] == 1):
                shape = with_dim(shape, -1, None)
        else:
            shape = broadcast(shape, weight.shape)
    statistic = Fact(widened(x.dtype), x.shape[:axis] + (1,) * (len(x.shape) - axis))
    return [Fact(x.dtype, shape), statistic, statistic]


@rule()
def split_heads(x: Fact, *, heads: int | None) -> Fact:
    if x.shape is None or len(x.shape) == 4:
        return Fact(x.dtype, x.shape or (None,) * 4)
    return Fact(x.dtype, (x.shape[0], heads, x.shape[1], quotient(x.shape[2:], [heads])))


@rule()
def projection_bias(x: Fact, bias: Fact) -> Fact:
    if x.shape is not None and len(x.shape) != 3:
        return Fact(x.dtype, x.shape)
    return Fact(x.dtype if x.dtype == bias.dtype else None, broadcast(x.shape, bias.shape))


@rule()
def attention(q: Fact, k: Fact, v: Fact, *_: Any, heads: int | None, **__: Any) -> tuple[Fact, Fact]:
    batch, count, time = split_heads(q, heads=heads).shape[:3]
    shape: Shape = (batch, count, time, dim(v, 3))
    if q.shape is None or len(q.shape) == 3:
        shape = q.shape and (batch, time, product((count, dim(v, 3))))
    return Fact(q.dtype, shape), Fact(q.dtype, (None, count, time, dim(k, 2)))


@rule()
def _attention(q: Fact, k: Fact, v: Fact, mask: Fact | None, *, repeats: int, **_: Any) -> Fact:
    if repeats != 1:
        k, v = (
            Fact(x.dtype, x.shape and with_dim(x.shape, len(x.shape) - 3, product((x.shape[-3], repeats))))
            for x in (k, v)
        )
    scores = matmul(q, k)
    return matmul(Fact(scores.dtype, broadcast(scores.shape, () if mask is None else mask.shape)), v)


@rule()
def _rotate_halves(x: Fact, cos: Fact, sin: Fact) -> Fact:
    return Fact(x.dtype, broadcast(broadcast(x.shape, cos.shape), sin.shape))


@rule()
def key_bias(mask: Fact, keys: Fact, **_: Any) -> Fact:
    return Fact(keys.dtype, (None, 1, None, dim(keys, 2)))


@rule()
def extend_cache(past: Fact | None, new: Fact, starts: Fact, length: Fact) -> Fact:
    sizes = 0 if past is None else dim(past, 2), single(length)
    time = max(sizes) if all(type(n) is int for n in sizes) else None
    return Fact(new.dtype, with_dim((past or new).shape or (None,) * 4, 2, time))


@rule()
def linear_attention(q: Fact, k: Fact, v: Fact, state: Fact | None, *_: Any, **__: Any) -> list[Fact]:
    kept = (state or q).dtype
    return [Fact(q.dtype, (dim(q, 0), dim(q, 1), None)), Fact(kept, (None,) * 4), Fact(kept, (None,) * 5)]


@rule("rnn", "gru", "lstm")
def recurrent(x: Fact, w: Fact, r: Fact, *_: Any, **__: Any) -> list[Fact]:
    state = Fact(x.dtype, (dim(x, 1), dim(r, 1)))
    return [Fact(x.dtype, (dim(x, 0), *state.shape)), state, state]
