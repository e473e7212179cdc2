"""Convolutions and matrix products. A layer is activation(product(x, w * factors) + bias + residual)."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from graphrt.cpu.emitted.folding import ACTIVATIONS
from graphrt.cpu.ffi.primitive import ABSENT, Form
from graphrt.kernels.base import Array, Ints, Static
from graphrt.kernels.elementwise.arithmetic import add
from graphrt.kernels.layers.conv import conv, conv_transpose, conv_window, transpose_geometry
from graphrt.kernels.layers.linalg import matmul
from graphrt.kernels.layers.window import Padding
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op

Floats = tuple[float, ...]


@dataclass(frozen=True)
class Layer(Form):
    """Its operands are x, w, the factors, the bias, the residual, and `_pack` of w and the factors."""

    transposed: bool  # Then it has no factors.
    half: bool  # The products' operands may be rounded to bfloat16.
    activation: str = ""
    alpha: float = 0.0
    beta: float = 0.0
    window: tuple[Ints, ...] = ()  # For each spatial axis: the kernel's size, stride, dilation, and both pads.
    groups: int = 1
    inner: bool = False  # Winograd's form is allowed.
    saves: bool = False  # The activation's operand is a second result.
    narrows: bool = False  # The results are bfloat16, for a layer that rounds its input.
    rows = (0, 4)

    def takes(self, place: int, dtype: Any) -> bool:
        return bool(dtype == np.float32 or (place == 0 and self.half and dtype == jax.numpy.bfloat16))

    def apply(self, shape: Ints, x: Array, w: Array, *ending: Any) -> Array:
        """The result, which has this shape. A residual that has another is added afterwards."""
        factors, bias, residual, packed = ending
        if residual is not None and residual.shape != shape:
            y = replace(self, activation="").apply(shape, x, w, factors, bias, None, packed)
            return ACTIVATIONS[self.activation](add(y, residual), self.alpha, self.beta)
        if not self.window:
            x, residual = jax.lax.collapse(x, 0, -1), None if residual is None else jax.lax.collapse(residual, 0, -1)
        fits = 0 not in shape and fits_handlers(self.window)
        return self(
            x, w, factors, bias, residual, packed if packed is None or packed.size else None, fits=fits
        ).reshape(shape)

    def body(self, x: Array, w: Array, factors: Array, *terms: Array) -> list[Array]:
        x = x.astype(w.dtype) if self.takes(0, x.dtype) and w.dtype == np.float32 else x
        w = w * factors.reshape(-1, *[1] * (w.ndim - 1)) if factors.size else w
        if self.window:
            _, strides, dilations, before, after = zip(*self.window, strict=True)
            attrs: Any = {"strides": strides, "dilations": dilations, "pads": before + after, "groups": self.groups}
            y = (conv_transpose if self.transposed else conv)(x, w, layout="nhwc", **attrs)
        else:
            y = matmul(x, w, transpose_b=not self.transposed)
        y = sum((term for term in terms[:2] if term.size), y)
        results = [ACTIVATIONS[self.activation](y, self.alpha, self.beta), y][: 1 + self.saves]
        return [result.astype("bfloat16") for result in results] if self.narrows else results

    def saving(self) -> Form:
        return replace(self, saves=self.activation not in ("", "relu", "clip"))

    def backward(self, varied: Ints, *operands: Array) -> list[Array]:
        """With an activation, the gradient for the residual takes the cotangent's memory."""
        (x, w, factors, _, _, packed, saved, g), active = operands, bool(self.activation)
        results = [operands[i] if i in varied else (0,) for i in range(4)] + [g] * active
        arrays, aliases = (x, w, factors, g, saved if active else ABSENT), {3: 4} if active else {}
        return [*[*self.call("_gradient", results, *arrays, input_output_aliases=aliases), g][:5], packed * 0]


def fits_handlers(window: tuple[Ints, ...]) -> bool:
    numbers = np.array(window, float).reshape(-1, 5)
    return bool(len(numbers) <= 3 and numbers[:, 1].prod() <= 4096 and (abs(numbers) < 2**15).all())


@dataclass(frozen=True)
class Product(Form):
    """`matmul` of two stacks of equally many matrices."""

    transpose_a: bool
    transpose_b: bool

    def body(self, a: Array, b: Array) -> list[Array]:
        return [matmul(a, b, **vars(self))]

    def backward(self, varied: Ints, a: Array, b: Array, _: Array, g: Array) -> list[Array]:
        flip_a, flip_b = self.transpose_a, self.transpose_b
        for_a = Product(flip_b, True).native(b, g) if flip_a else Product(False, not flip_b).native(g, b)
        return for_a + (Product(True, flip_a).native(g, a) if flip_b else Product(not flip_a, False).native(a, g))


@op(jax_only=True)
def _conv(
    x: Array,
    w: Array,
    size: Static | None = None,
    *ending: Array | None,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    output_padding: Ints = (),
    groups: int = 1,
    padding: Padding = "explicit",
    transposed: bool = False,
    half: bool = False,
    inner: bool = False,
    narrow: Ints = (),
    activation: str = "",
    constants: Floats = (0.0, 0.0),
) -> Array:
    """A layer of `conv` or `conv_transpose`, with `x` and the result channels-last.

    `narrow` has 0 if `x` is bfloat16 in the place of float32, and 1 if the result is to be.
    """
    dtype = w.dtype if 0 in narrow else x.dtype
    nchw: Any = jax.ShapeDtypeStruct((x.shape[0], x.shape[-1], *x.shape[1:-1]), dtype)  # As messages should say it.
    if transposed:
        placed = transpose_geometry(nchw, w, size, strides, pads, dilations, output_padding, groups, padding, "nchw")
        (strides, dilations, edges), reach = placed, np.multiply(np.subtract(w.shape[2:], 1), placed[1])
        sizes = np.maximum(np.subtract(x.shape[1:-1], 1) * strides + 1 + np.sum(edges, 1) - reach, 0).tolist()
        pairs = (reach[:, None] - edges).tolist()
    else:
        _, strides, dilations, pairs, _, sizes = conv_window(nchw, w, strides, pads, dilations, groups, padding, "nchw")
    window = tuple((*axis, *pair) for *axis, pair in zip(w.shape[2:], strides, dilations, pairs, strict=True))
    (factors, bias, *rest), channels = ending, w.shape[1] * groups if transposed else len(w)
    bias = None if bias is None else jax.numpy.broadcast_to(widened(bias).ravel(), channels)
    layer = Layer(transposed, half, activation, constants[0], constants[1], window, groups, inner, narrows=1 in narrow)
    wide = (widened(x), widened(w)) if x.dtype == w.dtype else (x, w)
    y = layer.apply((x.shape[0], *sizes, channels), *wide, factors, bias, *rest)
    return y if layer.narrows else y.astype(dtype)


@op(jax_only=True)
def _linear(
    x: Array,
    w: Array,
    *ending: Array | None,
    transposed: bool,
    half: bool,
    activation: str,
    constants: Floats,
    narrow: Ints = (),
) -> Array:
    """A layer of `matmul` with a matrix that is [outputs, inputs], or its transpose. `narrow` is as for `_conv`."""
    shape = jax.eval_shape(lambda: matmul(x.astype(w.dtype) if 0 in narrow else x, w, transpose_b=not transposed)).shape
    return Layer(transposed, half, activation, constants[0], constants[1], narrows=1 in narrow).apply(
        shape, x, w, *ending
    )
