"""Twins of public ops: stacks of products, attention, softmax, the norms over the last axis, and pools."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from graphrt.cpu.emitted.fused import _attention
from graphrt.cpu.ffi.layers import Product, fits_handlers
from graphrt.cpu.ffi.primitive import Form
from graphrt.kernels.base import Array, Ints
from graphrt.kernels.layers.linalg import matmul
from graphrt.kernels.layers.norm import layer_norm, rms_norm, softmax
from graphrt.kernels.layers.pool import avg_pool, global_pool, max_pool, reduce_windows
from graphrt.kernels.layers.window import Window, place_window, window_counts
from graphrt.kernels.table import op


@dataclass(frozen=True)
class Attention(Form):
    """Operands and result are [batch, positions, heads, width], as products make and take them. Then comes the mask."""

    scale: float
    replaces: bool
    zero_nan: bool
    half: bool

    def body(self, *operands: Array) -> list[Array]:
        q, k, v = (x.swapaxes(1, 2) for x in operands[:3])
        return [_attention(q, k.mT, v, operands[3] if operands[3].size else None, **vars(self)).swapaxes(1, 2)]

    def backward(self, varied: Ints, *xs: Array) -> list[Array] | None:
        return None if 3 in varied else self.call("_gradient", [x.shape for x in xs[:3]], *xs[:4], xs[5])


@dataclass(frozen=True)
class Softmax(Form):
    rows = (0,)

    def body(self, x: Array) -> list[Array]:
        return [softmax(x)]

    def backward(self, varied: Ints, x: Array, *others: Array) -> list[Array]:
        return self.call("_gradient", [x.shape], *others)


@dataclass(frozen=True)
class Norm(Form):
    centre: bool
    epsilon: float
    rows = (0,)

    def body(self, x: Array, *vectors: Array) -> list[Array]:
        scale, bias = (item if item.size else None for item in vectors)
        return [
            (functools.partial(layer_norm, bias=bias) if self.centre else rms_norm)(x, scale, epsilon=self.epsilon)[0]
        ]

    def backward(self, varied: Ints, x: Array, scale: Array, *others: Array) -> list[Array]:
        for_x, sums = self.call("_gradient", [x.shape, (2, x.shape[-1])], x, scale, others[-1])
        return [for_x, *sums]


@dataclass(frozen=True)
class Pool(Form):
    """The maximum or the sum of each window of a channels-last image."""

    is_max: bool
    window: tuple[Ints, ...]  # As a layer's.
    rows = (0,)

    def body(self, x: Array) -> list[Array]:
        kernel, strides, dilations, *pads = zip(*self.window, strict=True)
        return [
            reduce_windows(
                x, self.is_max, Window(kernel, strides, dilations, (*zip(*pads, strict=True),), (), ()), "nhwc"
            )
        ]

    def backward(self, varied: Ints, x: Array, *others: Array) -> list[Array]:
        return self.call("_gradient", [x.shape], x, *others)


@dataclass(frozen=True)
class Mean(Form):
    def body(self, x: Array) -> list[Array]:
        return [x.mean(1)]


def _product(a: Array, b: Array, **attrs: bool) -> Array | None:
    depths = [
        x.shape[-2:][index] for x, index in ((a, not attrs["transpose_a"]), (b, attrs["transpose_b"])) if x.ndim > 1
    ]
    if len(depths) < 2 or a.shape[:-2] != b.shape[:-2] or depths[0] != depths[1]:
        return None
    y = Product(**attrs)(*(jax.lax.collapse(x[None], 0, -2) for x in (a, b)))
    return y.reshape(*a.shape[:-2], *y.shape[1:])


def _attend(q: Array, k: Array, v: Array, mask: Array | None = None, *, scale: float, **flags: Any) -> Array | None:
    """Only the mask may broadcast."""
    scores, masked = (*q.shape[:-1], k.shape[-1]), () if mask is None else mask.shape
    fits = q.ndim in (3, 4) and k.shape[:-1] == (*q.shape[:-2], q.shape[-1]) and v.shape[:-1] == k.mT.shape[:-1]
    if flags.pop("repeats") != 1 or not fits or jax.numpy.broadcast_shapes(masked, scores) != scores:
        return None
    q4, k4, v4, mask = (x if x is None else x.reshape((1,) * (4 - x.ndim) + x.shape) for x in (q, k.mT, v, mask))
    y = Attention(float(scale), **flags)(*(x.swapaxes(1, 2) for x in (q4, k4, v4)), mask)  # type: ignore[union-attr]
    return y.swapaxes(1, 2).reshape(*q.shape[:-1], v.shape[-1])


def _softmax(x: Array, *, axis: int, flatten: bool) -> Array | None:
    return Softmax()(x) if x.ndim > 1 and axis in (-1, x.ndim - 1) else None


def _norm(body: Any, x: Array, *vectors: Array | None, axis: int, epsilon: float) -> tuple[Array, ...] | None:
    """XLA drops the statistics unless they are read."""
    if x.ndim < 2 or axis not in (-1, x.ndim - 1) or any(v is not None and v.shape != x.shape[-1:] for v in vectors):
        return None
    return Norm(body is layer_norm, float(epsilon))(*(x, *vectors, None, None)[:3]), *body(x, epsilon=epsilon)[1:]


def _pool(is_max: bool, x: Array, *, layout: str, count_padding: bool = False, **attrs: Any) -> Array | None:
    if layout != "nhwc" or x.ndim < 3 or x.dtype != "float32" or max(attrs["dilations"], default=1) > 1:
        return None
    placed = place_window(x.shape[1:-1], **attrs)
    window = tuple((*axis, *pair) for *axis, pair in zip(*placed[:4], strict=True))
    y = Pool(is_max, window)(x, fits=fits_handlers(window))
    return y if is_max else y / window_counts(x.shape[1:-1], placed, count_padding).astype(x.dtype)[..., None]


def _global_pool(x: Array, *, mode: str, p: float, layout: str) -> Array | None:
    if (mode, layout, x.dtype.name) != ("avg", "nhwc", "float32") or x.ndim < 3:
        return None
    return jax.numpy.expand_dims(Mean()(jax.lax.collapse(x, 1, -1)), range(1, x.ndim - 1))


def _twin(body: Callable[..., Any], fast: Callable[..., Any]) -> str:
    """Define an op with the signature of `body`, which that computes where `fast` gives None."""

    @functools.wraps(body)
    def either(*operands: Any, **attrs: Any) -> Any:
        return body(*operands, **attrs) if (result := fast(*operands, **attrs)) is None else result

    either.__module__ = __name__
    op(name=(name := f"_native_{body.__name__.lstrip('_')}"), jax_only=True)(either)
    return name


_FAST: dict[Any, Any] = {matmul: _product, _attention: _attend, softmax: _softmax, global_pool: _global_pool}
_FAST |= {body: functools.partial(_norm, body) for body in (layer_norm, rms_norm)}
_FAST |= {body: functools.partial(_pool, body is max_pool) for body in (max_pool, avg_pool)}
TWINS = {body.__name__: _twin(body, fast) for body, fast in _FAST.items()}
