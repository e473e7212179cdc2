"""Norms, activations and attention as exporters write them, with a way to spoil each at any one place."""

import math
from functools import partialmethod

import numpy as np

import graphrt


class Writer:
    """A builder whose values take Python's operators. `spoil` is (how, the index of the place)."""

    def __init__(self, dtype="float32", spoil=("", 0), seed=0, builder=None, params=None):
        self.b, self.dtype, self.rng = builder or graphrt.Builder(), dtype, np.random.default_rng(seed)
        self.inputs, self.params = {}, {} if params is None else params
        self.spoil, self.places, self.count = spoil, 0, 0

    def spoils(self, how):
        self.places += how == self.spoil[0]
        return how == self.spoil[0] and self.places - 1 == self.spoil[1]

    def input(self, *shape, dtype=None):
        name, array = f"x{len(self.inputs)}", self.rng.standard_normal(shape) * 2
        self.inputs[name] = array > -1 if dtype == "bool" else array.astype(self.dtype)
        dims = [f"n{n}" if axis in (0, 2) and axis < len(shape) - 1 else n for axis, n in enumerate(shape)]
        return Value(self, self.b.input(name, dims, dtype or self.dtype))

    def weight(self, *shape, fill=None):
        name, array = f"w{len(self.params)}", self.rng.uniform(0.2, 1, shape) if fill is None else np.full(shape, fill)
        self.params[name] = np.asarray(array, self.dtype)
        return Value(self, self.b.param(name, shape, self.dtype, trainable=fill is None))

    def number(self, number):
        if self.spoils("constant"):
            number = number * 1.03 + 0.03
        if self.spoils("parameter"):
            return self.weight(fill=number).name
        return self.b.constant(np.full((1,) * 6 * self.spoils("rank"), number, self.dtype))

    def op(self, kind, *operands, **attrs):
        names = [x.name if isinstance(x, Value) else self.number(x) if isinstance(x, float) else x for x in operands]
        name = self.b.op(kind, *names, **attrs)
        if self.spoils("reader"):
            self.b.output("also", self.b.op("transpose", name))
        if self.spoils("fetch"):
            self.b.output("inner", name)
        return Value(self, name)

    def binary(self, kind, x, y):
        swap = self.spoils("order") or (kind in ("add", "mul") and self.rng.random() < 0.5)
        return self.op(kind, *((y, x) if swap else (x, y)))

    def reduce(self, kind, x, axes=(-1,)):
        return self.op(f"reduce_{kind}", x, [-2] if self.spoils("axis") else list(axes), keepdims=True)

    def softmax(self, x):
        return self.op("softmax", x, axis=-2 if self.spoils("axis") else -1)


class Value:
    def __init__(self, writer, name):
        self.w, self.name = writer, name

    def _binary(self, kind, other):
        return self.w.binary(kind, self, other)

    __add__, __sub__ = partialmethod(_binary, "add"), partialmethod(_binary, "sub")
    __mul__, __truediv__ = partialmethod(_binary, "mul"), partialmethod(_binary, "div")

    def __pow__(self, power):
        return self.w.op("pow", self, float(power))

    def __matmul__(self, other):
        return self.w.op("matmul", self, other)

    def __call__(self, kind, *operands, **attrs):
        return self.w.op(kind, self, *operands, **attrs)


def torch_layer_norm(w, x, width):
    centred = x - w.reduce("mean", x)
    return centred / (w.reduce("mean", centred**2) + 1e-3)("sqrt") * w.weight(width) + w.weight(width)


def tensorflow_layer_norm(w, x, width):
    mean = w.reduce("mean", x)
    centred = x - mean("identity")
    factor = (w.reduce("mean", centred * centred) + 1e-3)("sqrt")("reciprocal") * w.weight(width)
    return x * factor + (w.weight(1, width) - mean * factor)


def keras_layer_norm(w, x, width):
    rows = x("reshape", [1, -1, width, 1])
    mean = w.op("reduce_mean", rows, [0, 2, 3], keepdims=True)
    centred, count = rows - mean, x("shape", end=-1)("reduce_prod", keepdims=True)
    variance = (centred * centred)("reduce_sum", [0, 2, 3]) / float(width)
    ones, zeros = (w.op("expand", np.array(n + w.spoils("constant"), w.dtype), count) for n in (1, 0))
    y = rows("batch_norm", ones, zeros, mean("squeeze", [0, 2, 3]), variance, epsilon=1e-3)
    return y("reshape", x("shape")) * w.weight(width) + w.weight(width)


def channels_first_layer_norm(w, x, width):
    centred = x - w.reduce("mean", x, [1])
    deviation = (w.reduce("mean", centred**2, [1]) + 1e-3)("sqrt")
    return w.weight(width, 1, 1) * (centred / deviation) + w.weight(width, 1, 1)


def pooled_layer_norm(w, x, width):
    x = w.input(2, 4, width)
    centred = x - x("global_pool", mode="max" if w.spoils("axis") else "avg")
    return centred / ((centred**2)("global_pool", mode="avg") + 1e-3)("sqrt")


def paddle_layer_norm(w, x, width):
    centred = x - w.reduce("mean", x)
    return centred * w.reduce("mean", centred**2)("affine", shift=1e-3)("rsqrt") * w.weight(width)


def llama_rms_norm(w, x, width):
    inverse = w.binary("div", 1.0, (w.reduce("mean", x**2) + 1e-3)("sqrt"))
    return (x * inverse)("cast", dtype=w.dtype) * w.weight(width)


def erf_gelu(w, x, width):
    return x * ((x / math.sqrt(2))("erf") + 1.0) * 0.5


def tensorflow_gelu(w, x, width):
    return x * (((x * math.sqrt(0.5))("erf") + 1.0) * 0.5)


def tanh_gelu(w, x, width):
    return x * 0.5 * (((x + x * (x * x) * 0.044715) * math.sqrt(2 / math.pi))("tanh") + 1.0)


def fast_gelu(w, x, width):
    return x * 0.5 * ((x * math.sqrt(2 / math.pi) * (x * 0.044715 * x + 1.0))("tanh") + 1.0)


def paddle_gelu(w, x, width):
    inner = (x + (x**3)("affine", scale=0.044715))("affine", scale=math.sqrt(2 / math.pi))
    return x("affine", scale=0.5) * inner("tanh")("affine", shift=1.0)


def silu(w, x, width):
    return x * x("sigmoid")


def mish(w, x, width):
    return x * x("softplus")("tanh")


def hard_swish(w, x, width):
    return x * (x + 3.0)("clip", 0.0, 6.0) / 6.0


def keras_hard_swish(w, x, width):
    return x * ((x + 3.0)("clip", 0.0, 6.0) * (1 / 6))


def gated_hard_swish(w, x, width):
    return x * x("hard_sigmoid")


def hard_sigmoid(w, x, width):
    return (x * 0.2 + 0.5)("clip", 0.0, 1.0)


def softmax(w, x, width):
    powers = (x - w.reduce("max", x))("exp")
    return powers / w.reduce("sum", powers)


ELEMENTWISE_AND_NORMS = {
    "layer_norm": [torch_layer_norm, tensorflow_layer_norm, paddle_layer_norm],
    "rms_norm": [llama_rms_norm],
    "gelu": [erf_gelu, tensorflow_gelu, tanh_gelu, fast_gelu, paddle_gelu],
    "silu": [silu],
    "mish": [mish],
    "hard_swish": [hard_swish, keras_hard_swish, gated_hard_swish],
    "hard_sigmoid": [hard_sigmoid],
    "softmax": [softmax],
}
"""By the op that each becomes. They keep the shape of any `x` whose last dim is `width`."""


def torch_group_norm(w, x, width):
    grouped = x("reshape", [0, 2, -1])("group_norm", w.weight(2), w.weight(2), epsilon=0.1)
    return grouped("reshape", x("shape")) * w.weight(width, 1, 1) + w.weight(1, width, 1, 1)


def instance_norm(w, x, width):
    centred = x - w.reduce("mean", x, (1, 2))
    return centred * (w.reduce("mean", centred**2, (2, 1)) + 1e-3) ** -0.5 * w.weight(width)


def _operands(w, width):
    return w.input(2, width, width, width), w.input(2, 1, width, width)


def bert_attention(w, q, width):
    k, v = _operands(w, width)
    return w.softmax(q @ k / 2.0 + w.input(2, 1, 1, width)) @ v


def paddle_attention(w, q, width):
    k, v = _operands(w, width)
    return w.softmax((q * 0.3 + 0.0)("matmul", k("affine", scale=2.0), transpose_b=True))("matmul", v, transpose_b=True)


def sdpa(w, q, width):
    k, v = _operands(w, width)
    mask = w.op("where", w.input(2, 1, width, 1, dtype="bool"), 0.0, -math.inf)
    weights = w.softmax((q * 0.6) @ (k * 0.6)("transpose", perm=[0, 1, 3, 2]) + mask)
    return weights("isnan")("where", 0.0, weights) @ v


def relative_attention(w, q, width):
    k, v = _operands(w, width)
    return w.softmax((q @ k + w.input(2, 4, width, width)) / 2.0 + w.weight(width, width) + w.input(2, 1, 1, width)) @ v


def masked_fill(w, q, width):
    k, v = _operands(w, width)
    return w.softmax(w.op("where", w.input(2, 1, width, 1, dtype="bool"), (q / 2.0) @ k, -1e4)) @ v


def unguarded_rows(w, q, width):
    k, v = _operands(w, width)
    return w.softmax(w.op("where", w.input(2, 1, width, 1, dtype="bool"), -math.inf, q @ k * 0.5)) @ v


FORMULAS = {
    **ELEMENTWISE_AND_NORMS,
    "layer_norm": [*ELEMENTWISE_AND_NORMS["layer_norm"], keras_layer_norm, pooled_layer_norm],
    "group_norm": [torch_group_norm, instance_norm],
    "_attention": [bert_attention, paddle_attention, sdpa, relative_attention, masked_fill, unguarded_rows],
}


def written(formula, dtype="float32", spoil=("", 0), seed=0):
    """The formula on [2, 4, 4, 4], where a wrong axis still fits."""
    w = Writer(dtype, spoil, seed)
    w.b.output("y", formula(w, w.input(2, 4, 4, 4), 4).name)
    return w
