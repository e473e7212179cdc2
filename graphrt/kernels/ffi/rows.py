"""Attention, softmax, the norms over the last axis, and pools."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphrt.kernels.base import Array, Ints
from graphrt.kernels.emitted.fused import _attention
from graphrt.kernels.ffi.primitive import Form, handler
from graphrt.kernels.layers.norm import layer_norm, rms_norm, softmax
from graphrt.kernels.layers.pool import avg_pool, max_pool, reduce_windows, window_counts
from graphrt.kernels.layers.window import Padding, Rounding, Window, place_window
from graphrt.kernels.table import op


@dataclass(frozen=True)
class Attention(Form):
    """Operands and result are [batch, positions, heads, width], as products make and take them. Then comes the mask."""

    scale: float
    replaces: bool
    zero_nan: bool

    def body(self, *operands: Any) -> list[Array]:
        q, k, v = (x.swapaxes(1, 2) for x in operands[:3])
        return [_attention(q, k.mT, v, operands[3] if operands[3].size else None, **vars(self)).swapaxes(1, 2)]

    def shapes(self, *operands: Any) -> list[Ints]:
        return [(*operands[0].shape[:3], operands[2].shape[3])]

    def native(self, *operands: Any) -> list[Array]:
        return handler("attention", self.shapes(*operands), *operands, **vars(self))

    def backward(self, varied: Ints, *operands: Any) -> list[Array] | None:
        shapes = [x.shape for x in operands[:3]]
        return None if 3 in varied else handler("attention_gradient", shapes, *operands[:4], operands[5], **vars(self))


@dataclass(frozen=True)
class Softmax(Form):
    rows = (0,)

    def body(self, *operands: Any) -> list[Array]:
        return [softmax(*operands)]

    def native(self, *operands: Any) -> list[Array]:
        return handler("softmax", self.shapes(*operands), *operands)

    def backward(self, varied: Ints, *operands: Any) -> list[Array]:
        return handler("softmax_gradient", self.shapes(*operands), *operands[1:])


@dataclass(frozen=True)
class Norm(Form):
    """Its operands are x, the scale and the bias."""

    centre: bool
    epsilon: float
    rows = (0,)

    def body(self, *operands: Any) -> list[Array]:
        x, vectors = operands[0], [item if item.size else None for item in operands[1 : 2 + self.centre]]
        return [(layer_norm if self.centre else rms_norm)(x, *vectors, epsilon=self.epsilon)[0]]  # type: ignore[operator]

    def native(self, *operands: Any) -> list[Array]:
        return handler("norm", self.shapes(*operands), *operands, **vars(self))

    def backward(self, varied: Ints, *operands: Any) -> list[Array]:
        x, scale, _, _, cotangent = operands
        for_x, sums = handler("norm_gradient", [x.shape, (2, x.shape[-1])], x, scale, cotangent, **vars(self))
        return [for_x, sums[0], sums[1]]


@dataclass(frozen=True)
class Pool(Form):
    """The maximum or the sum of each window of a channels-last image."""

    is_max: bool
    window: Window
    rows = (0,)

    def body(self, *operands: Any) -> list[Array]:
        return [reduce_windows(operands[0], self.is_max, self.window, "nhwc")]

    def shapes(self, *operands: Any) -> list[Ints]:
        return [(operands[0].shape[0], *self.window.output, operands[0].shape[-1])]

    def native(self, *operands: Any) -> list[Array]:
        return self._call("pool", self.shapes(*operands), *operands)

    def backward(self, varied: Ints, *operands: Any) -> list[Array]:
        return self._call("pool_gradient", [operands[0].shape], *operands)

    def _call(self, name: str, shapes: list[Ints], *operands: Any) -> list[Array]:
        window = [(*axis, before) for *axis, (before, _) in zip(*self.window[:4], strict=True)]
        return handler(name, shapes, *operands, is_max=self.is_max, window=window)


@op(jax_only=True)
def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float = 1.0,
    replaces: bool = False,
    zero_nan: bool = False,
) -> Array:
    """`_attention`. It is native for [batch, heads, ...] or [batch, ...], where only the mask broadcasts."""
    scores, masked = (*q.shape[:-1], k.shape[-1]), () if mask is None else mask.shape
    fits = q.ndim in (3, 4) and k.shape[:-1] == (*q.shape[:-2], q.shape[-1]) and v.shape[:-1] == k.mT.shape[:-1]
    if (
        not fits
        or len(masked) > q.ndim
        or any(n not in (1, m) for n, m in zip(masked[::-1], scores[::-1], strict=False))
    ):
        return _attention(q, k, v, mask, scale=scale, replaces=replaces, zero_nan=zero_nan)
    operands = (x.reshape((1,) * (4 - x.ndim) + x.shape).swapaxes(1, 2) for x in (q, k.mT, v))
    mask = mask if mask is None else mask.reshape((1,) * (4 - mask.ndim) + masked)
    y = Attention(float(scale), replaces, zero_nan)(*operands, mask)
    return y.swapaxes(1, 2).reshape(*q.shape[:-1], v.shape[-1])


@op(jax_only=True)
def _softmax(x: Array, *, axis: int = -1, flatten: bool = False) -> Array:
    return Softmax()(x) if x.ndim > 1 and axis in (-1, x.ndim - 1) else softmax(x, axis=axis, flatten=flatten)


@op(jax_only=True)
def _norm(x: Array, *vectors: Array | None, centre: bool, axis: int = -1, epsilon: float = 1e-5) -> Array:
    """The first result of `layer_norm` if `centre`, and else of `rms_norm`."""
    if x.ndim > 1 and axis in (-1, x.ndim - 1) and all(item is None or item.shape == x.shape[-1:] for item in vectors):
        return Norm(centre, float(epsilon))(*(x, *vectors, None, None)[:3])
    return (layer_norm if centre else rms_norm)(x, *vectors, axis=axis, epsilon=epsilon)[0]  # type: ignore[operator]


@op(jax_only=True)
def _pool(
    x: Array,
    *,
    mode: Literal["max", "avg"],
    kernel: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    padding: Padding = "explicit",
    rounding: Rounding = "floor",
    count_padding: bool = False,
) -> Array:
    """`max_pool` or `avg_pool` of channels-last `x`."""
    attrs: Any = {"strides": strides, "pads": pads, "dilations": dilations, "padding": padding, "rounding": rounding}
    window = place_window(x.shape[1:-1], kernel, **attrs)
    usual = x.ndim <= 5 and max(window.dilations) == 1 and np.prod(window.strides, dtype=float) <= 4096
    if x.dtype == np.float32 and usual:
        y = Pool(mode == "max", window)(x)
        return (
            y if mode == "max" else y / window_counts(x.shape[1:-1], window, count_padding).astype(x.dtype)[..., None]
        )
    attrs |= {"kernel": kernel, "layout": "nhwc"}
    return max_pool(x, **attrs) if mode == "max" else avg_pool(x, count_padding=count_padding, **attrs)
