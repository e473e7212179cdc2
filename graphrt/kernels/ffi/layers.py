"""Convolutions and matrix products. A layer is activation(product(x, w * factors) + bias + residual)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from graphrt import native
from graphrt.kernels.arrays import ON_NUMPY
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.elementwise import unary
from graphrt.kernels.elementwise.arithmetic import add, clip
from graphrt.kernels.ffi.primitive import ABSENT, HANDLERS, Form, handler
from graphrt.kernels.layers.conv import conv, conv_transpose, conv_window, transpose_geometry
from graphrt.kernels.layers.linalg import matmul
from graphrt.kernels.layers.window import Padding
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op

ACTIVATIONS: dict[str, Any] = {
    "": lambda y, alpha, beta: y,
    "relu": lambda y, alpha, beta: unary.relu(y),
    "clip": lambda y, alpha, beta: clip(y, jax.numpy.float32(alpha), jax.numpy.float32(beta)),
    "leaky_relu": lambda y, alpha, beta: unary.leaky_relu(y, alpha=alpha),
    "hard_swish": lambda y, alpha, beta: unary.hard_swish(y, alpha=alpha, beta=beta),
    "silu": lambda y, alpha, beta: jax.nn.silu(y),
    "gelu": lambda y, alpha, beta: unary.gelu(y),
    "gelu_tanh": lambda y, alpha, beta: unary.gelu(y, approximate=True),
}


@dataclass(frozen=True)
class Layer(Form):
    """Its operands are x, w, the factors, the bias, the residual, and `_pack` of w and the factors."""

    result: Ints  # The result's shape, without the batch.
    window: tuple[Ints, ...] = ()  # For each spatial axis: the kernel's size, stride, dilation, and both pads.
    groups: int = 1
    transposed: bool = False
    inner: bool = False  # Winograd's form is allowed.
    activation: str = ""
    alpha: float = 0.0
    beta: float = 0.0
    saves: bool = False  # The activation's operand is a second result.
    rows = (0, 4)

    @property
    def loops(self) -> bool:  # type: ignore[override]
        return bool(self.window)

    def apply(self, x: Array, w: Array, factors: Any, bias: Any, residual: Any, packed: Any) -> Array:
        """A residual that does not have the result's shape is added afterwards."""
        plain = residual is None or residual.shape == (len(x), *self.result)
        layer = self if plain else replace(self, activation="")
        if self.transposed and factors is not None:  # The handler's would belong to the channels of `x`.
            w, factors = w * factors, None
        operands = x, w, factors, bias, residual if plain else None, packed if packed is None or packed.size else None
        numbers = np.array(self.window, float).reshape(-1, 5)
        if len(numbers) <= 3 and numbers[:, 1].prod() <= 4096 and (abs(numbers) < 2**15).all() and min(self.result):
            y = layer(*operands)
        else:
            y = layer.body(*(ABSENT if item is None else item for item in operands))[0]
        return y if plain else ACTIVATIONS[self.activation](add(y, residual), self.alpha, self.beta)

    def body(self, x: Array, w: Array, factors: Array, bias: Array, residual: Array, _: Array) -> list[Array]:  # type: ignore[override]
        w = w * factors.reshape(-1, *[1] * (w.ndim - 1)) if factors.size else w
        if self.window:
            kernel, strides, dilations, before, after = zip(*self.window, strict=True)
            attrs: Any = {"strides": strides, "dilations": dilations, "pads": before + after, "groups": self.groups}
            y = (conv_transpose if self.transposed else conv)(x, w, layout="nhwc", **attrs)
        else:
            y = matmul(x, w, transpose_b=not self.transposed)
        for term in (bias.ravel(), residual):
            y = y + term if term.size else y
        return [ACTIVATIONS[self.activation](y, self.alpha, self.beta), y][: 1 + self.saves]

    def shapes(self, *operands: Any) -> list[Ints]:
        return [(operands[0].shape[0], *self.result)] * (1 + self.saves)

    def saving(self) -> Form:
        return replace(self, saves=self.activation not in ("", "relu", "clip"))

    def native(self, *operands: Any) -> list[Array]:
        return self._call("layer", [*self.shapes(*operands), (0,)][:2], *operands)[: 1 + self.saves]

    def backward(self, varied: Ints, *operands: Any) -> list[Array]:
        x, w, factors, _, _, packed, saved, cotangent = operands
        shapes = [operands[i].shape if i in varied else (0,) for i in range(4)]
        shapes.append(cotangent.shape if self.activation else (0,))
        saved, aliases = (saved, {3: 4}) if self.activation else (ABSENT, None)
        gradients = self._call("layer_gradient", shapes, x, w, factors, cotangent, saved, aliases=aliases)
        return [*gradients[:4], gradients[4] if self.activation else cotangent, jax.numpy.zeros_like(packed)]

    def _call(self, name: str, shapes: list[Ints], *operands: Any, aliases: Any = None) -> list[Array]:
        attrs = vars(self) | {"window": [axis[:4] for axis in self.window], "alpha": float(self.alpha)}
        return handler(name, shapes, *operands, aliases=aliases, **attrs | {"beta": float(self.beta)})


@dataclass(frozen=True)
class Product(Form):
    """`matmul` of two stacks of equally many matrices."""

    transpose_a: bool
    transpose_b: bool

    def body(self, *operands: Any) -> list[Array]:
        return [matmul(*operands, **vars(self))]

    def shapes(self, *operands: Any) -> list[Ints]:
        a, b = (x.shape for x in operands)
        return [(a[0], a[1 + self.transpose_a], b[2 - self.transpose_b])]

    def native(self, *operands: Any) -> list[Array]:
        return handler("product", self.shapes(*operands), *operands, **vars(self))

    def backward(self, varied: Ints, *operands: Any) -> list[Array]:
        (a, b, _, g), flip_a, flip_b = operands, self.transpose_a, self.transpose_b
        for_a = Product(flip_b, True).native(b, g) if flip_a else Product(False, not flip_b).native(g, b)
        return for_a + (Product(True, flip_a).native(g, a) if flip_b else Product(not flip_a, False).native(a, g))


@op
def _pack(w: Array, factors: Array | None = None, *, groups: int = 1, transposed: bool = False) -> Array:
    """A layer's weights as the handler reads them. It is empty, and the handler packs them, unless this runs ahead."""
    if not (ON_NUMPY.get() and HANDLERS and w.size and 2 <= w.ndim <= 5 and groups > 0 and len(w) % groups == 0):
        return ABSENT
    w = w.T if transposed else w
    grouped = w.reshape(groups, -1, w.shape[1], *[1] * (5 - w.ndim), *w.shape[2:])
    return native.kernels.pack_filter(np.require(grouped, None, "A"), factors if factors is None else factors.copy())


@op(jax_only=True)
def _conv(
    x: Array,
    w: Array,
    factors: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    packed: Array | None = None,
    size: Static | None = None,
    *,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    output_padding: Ints = (),
    groups: int = 1,
    padding: Padding = "explicit",
    transposed: bool = False,
    inner: bool = False,
    activation: str = "",
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Array:
    """A layer of `conv` or `conv_transpose`, with `x` and the result channels-last."""
    source: Any = jax.ShapeDtypeStruct((x.shape[0], x.shape[-1], *x.shape[1:-1]), x.dtype)  # As messages should say it.
    if transposed:
        geometry = transpose_geometry(
            source, w, size, strides, pads, dilations, output_padding, groups, padding, "nchw"
        )
        (strides, dilations, edges), reach = geometry, np.multiply(np.subtract(w.shape[2:], 1), geometry[1])
        sizes = np.maximum(np.subtract(x.shape[1:-1], 1) * strides + 1 + np.sum(edges, 1) - reach, 0).tolist()
        result, pairs = (*sizes, w.shape[1] * groups), (reach[:, None] - edges).tolist()
    else:
        _, strides, dilations, pairs, _, sizes = conv_window(
            source, w, strides, pads, dilations, groups, padding, "nchw"
        )
        result = (*sizes, len(w))
    window = tuple((*axis, *pair) for *axis, pair in zip(w.shape[2:], strides, dilations, pairs, strict=True))
    layer = Layer(result, window, groups, transposed, inner, activation, alpha, beta)
    bias = None if bias is None else jax.numpy.broadcast_to(widened(bias).ravel(), result[-1:])
    wide = (widened(x), widened(w)) if x.dtype == w.dtype else (x, w)
    return layer.apply(*wide, factors, bias, residual, packed).astype(x.dtype)


@op(jax_only=True)
def _matmul(
    a: Array,
    b: Array,
    factors: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    packed: Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str = "",
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Array:
    """A layer of `matmul`. Only a `b` that is a matrix has factors and a bias."""
    fits = min(a.ndim, b.ndim) >= 2 and a.size and b.size and a.shape[-1 - transpose_a] == b.shape[-2 + transpose_b]
    if fits and b.ndim == 2:
        a, columns = a.mT if transpose_a else a, b.shape[not transpose_b]
        shape = (*a.shape[:-1], columns)
        plain = residual is None or residual.shape == shape
        layer = Layer((columns,), (), 1, not transpose_b, False, activation if plain else "", alpha, beta)
        rows = residual.reshape(-1, columns) if plain and residual is not None else None
        y = layer.apply(a.reshape(-1, a.shape[-1]), b, factors, bias, rows, packed).reshape(shape)
        if plain:
            return y
    elif fits and a.shape[:-2] == b.shape[:-2]:
        y = Product(transpose_a, transpose_b)(*(x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (a, b)))
        y = y.reshape(*a.shape[:-2], *y.shape[1:])
    else:
        y = matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
        y = y if factors is None else y * factors
        y = y if bias is None else y + bias
    return ACTIVATIONS[activation](y if residual is None else add(y, residual), alpha, beta)
