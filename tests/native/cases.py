"""Random small programs for the native kernels: any sizes, attributes and memory layouts, from a seed.

A tame case is valid, and its kernels must not decline it. In a wild one, sizes, attributes and values are now and then
replaced by awkward ones, so that it may make no sense.
"""

import numpy as np

import graphrt
from graphrt.cpu.emitted.epilogue import STEPS, STEPS_WITH_CONSTANTS
from graphrt.ir.schema import SIGNATURES
from tests.forests import random_forest
from tests.native import decoder_cases, rounded_cases

FAMILIES = [*decoder_cases.FAMILIES, *rounded_cases.FAMILIES]
UNARY_STEPS, BINARY_STEPS = (
    {kind for kind in STEPS - STEPS_WITH_CONSTANTS if len(SIGNATURES[kind].operands) == count} for count in (1, 2)
)
SMOOTH = sorted({*UNARY_STEPS, "softsign"} - {"sqrt", "rsqrt", "reciprocal", "exp"})


class Case:
    def __init__(self, seed, wild=False, families=FAMILIES):
        self.rng, self.wild = np.random.default_rng([seed, wild]), wild
        self.b, self.inputs, self.params = graphrt.Builder(), {}, {}
        self.unit = None  # With one, the case runs on it, in bfloat16.
        self.family = families[seed % len(families)]
        results = self.family(self)
        for index, value in enumerate([results] if isinstance(results, str) else results):
            self.b.output(f"y{index}", value)
        self.program = self.b.build()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flip(self, chance=0.5):
        return bool(self.rng.random() < chance)

    def number(self, low, high):
        """A size or an attribute."""
        if self.wild and self.flip(0.04):
            return self.pick(0, -1, -3, 1, high + 7, 2**31, -(2**40), 2**62)
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def size(self, most):
        """Small, or next to a multiple of a vector's width, or anything."""
        near = self.pick(4, 8, 16, 32, 64, 128) + self.pick(-1, 0, 0, 1)
        return min(most, self.pick(int(self.rng.integers(1, 5)), near, int(self.rng.integers(1, most + 1))))

    def values(self, shape, scale=1.0, positive=False):
        shape = list(shape)
        if self.wild and shape and self.flip(0.08):
            shape[self.rng.integers(len(shape))] = self.pick(0, 1, 2, 5)
        if self.wild and self.flip(0.03):
            shape = self.pick(shape[1:], [*shape, 1], [2, *shape])
        values = self.rng.uniform(0.5, 2, shape) if positive else self.rng.normal(size=shape)
        return self.laid_out(np.asarray(values * scale, np.float32))

    def laid_out(self, x):
        """The same values, with axes reordered, reversed or spread out in memory."""
        if self.flip(0.3) or not x.ndim:
            return x
        order = self.pick(self.rng.permutation(x.ndim), [0, *range(2, x.ndim), 1][: x.ndim])
        steps = [self.pick(1, 1, 1, 1, 1, -1, 2) for _ in order]
        room = np.empty([x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], x.dtype)
        view = room[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
        view[...] = x
        return view

    def given(self, array):
        name = self.b.input(f"x{len(self.inputs)}", None, array.dtype)
        self.inputs[name] = array
        return name

    def input(self, shape, **how):
        return self.given(self.values(shape, **how))

    def weight(self, shape, varying=0.15, **how):
        if self.flip(varying):
            return self.input(shape, **how)
        array = self.values(shape, **how)
        name = self.b.param(f"w{len(self.params)}", array.shape, "float32")
        self.params[name] = array
        return name

    def product_weight(self, shape, varying=0.15, **how):
        """Now and then it is stored in 8 or 16 bits."""
        if self.flip(0.6):
            return self.weight(shape, varying, **how)
        dtype, scale = self.pick("float16", "bfloat16", "int8"), np.float32(how["scale"] / 30)
        array = self.laid_out(
            (self.values(shape, **how) / (scale if dtype == "int8" else 1)).clip(-128, 127).astype(dtype)
        )
        name = self.b.param(f"w{len(self.params)}", array.shape, array.dtype)
        self.params[name] = array
        wide = self.b.op("cast", name, dtype="float32")
        return self.b.op("mul", wide, scale) if dtype == "int8" else wide

    def steps(self, y, shape, most=4):
        """Elementwise ops on `y`, with operands that broadcast in every way."""
        for _ in range(self.rng.integers(most + 1)):
            kind = self.pick(*SMOOTH, *sorted(BINARY_STEPS) * 2, "add", "mul", "clip", "square")
            if kind == "clip":
                y = self.b.op("clip", y, *(self.pick(None, np.float32(bound)) for bound in (-0.5, 1)))
            elif kind == "square":
                y = self.b.op("tanh", self.pick(self.b.op("mul", y, y), self.b.op("pow", y, np.float32(2))))
            elif kind in BINARY_STEPS:
                dims = [self.pick(n, n, 1) for n in shape][self.rng.integers(len(shape) + 1) * self.flip(0.4) :]
                other = self.weight(dims, 0.5, positive=kind == "div")
                y = self.b.op(kind, *([other, y] if kind not in ("div", "prelu") and self.flip() else [y, other]))
            else:
                attrs = {"affine": {"scale": 0.7, "shift": -0.2}, "gelu": {"approximate": self.flip()}}
                y = self.b.op(kind, y, **attrs.get(kind, {}))
        return y


def family(function):
    FAMILIES.append(function)
    return function


def _window(c, rank, most_kernel):
    kernel = [int(c.rng.integers(1, most_kernel + 1)) for _ in range(rank)]
    attrs = {"strides": c.numbers(rank, 1, 3), "dilations": [c.pick(1, 1, c.number(1, 3)) for _ in range(rank)]}
    attrs["pads"] = [c.number(0, n - 1) for n in kernel * 2]
    reach = [(n - 1) * min(max(d, 1), 3) for n, d in zip(kernel, attrs["dilations"], strict=True)]
    return kernel, attrs, [n + c.size([150, 24, 6][rank - 1]) for n in reach]


def _convolution(c, x, inputs, outputs, kernel, groups=1, **attrs):
    w = c.product_weight([outputs * groups, inputs, *kernel], scale=(inputs * np.prod(kernel)) ** -0.5)
    return c.b.op("conv", x, w, c.pick(None, c.weight([outputs * groups])), groups=groups, **attrs)


def _counts(sizes, kernel, attrs):
    """The spatial shape of a convolution's result."""
    pads, rank = attrs["pads"], len(sizes)
    spans = [n + pads[i] + pads[i + rank] - (kernel[i] - 1) * attrs["dilations"][i] for i, n in enumerate(sizes)]
    return [
        min(max((span - 1) // (stride or 1) + 1, 1), 1000) for span, stride in zip(spans, attrs["strides"], strict=True)
    ]


@family
def conv(c):
    rank, batch, groups = c.pick(1, 2, 2, 3), c.size(3), c.pick(1, 1, 1, 2, 3)
    (kernel, attrs, sizes), inputs, outputs = _window(c, rank, 4), c.size(70), c.size(80)
    padding = c.pick("explicit", "explicit", "explicit", "same_upper", "same_lower")
    if c.flip(0.15):
        x = c.input([batch, *sizes, inputs * groups])
        return _convolution(c, x, inputs, outputs, kernel, groups, padding=padding, layout="nhwc", **attrs)
    y = _convolution(
        c, c.input([batch, inputs * groups, *sizes]), inputs, outputs, kernel, groups, padding=padding, **attrs
    )
    return c.steps(
        y, [batch, outputs * groups, *(_counts(sizes, kernel, attrs) if padding == "explicit" else [1] * rank)]
    )


@family
def pointwise(c):
    shape, outputs = [c.size(3), c.size(900), c.size(20), c.size(20)], c.size(500)
    y = _convolution(c, c.input(shape), shape[1], outputs, [1, 1])
    if c.flip():
        y = c.b.op("batch_norm", y, *(c.weight([outputs], 0, positive=True) for _ in range(4)))
    return c.pick(Case.steps, _finished)(c, y, [shape[0], outputs, *shape[2:]])


@family
def depthwise(c):
    rank, batch, channels = c.pick(1, 2, 2, 2, 3), c.size(2), 1 + c.size(100)
    kernel, attrs, sizes = _window(c, rank, [9, 7, 3][rank - 1])
    if c.flip(0.7):  # The forms that have a kernel of their own.
        kernel[-1], attrs["dilations"][-1], attrs["strides"][-1] = c.pick(3, 5, 7, 9), 1, c.pick(1, 2)
        sizes[-1] += kernel[-1]
    y = _convolution(c, c.input([batch, channels, *sizes]), 1, 1, kernel, channels, **attrs)
    return c.pick(Case.steps, _finished)(c, y, [batch, channels, *_counts(sizes, kernel, attrs)])


@family
def separable(c):
    """Mostly large enough for the layers to be taken together."""
    batch, channels, taps, stride = c.pick(1, 1, 2), c.pick(128, 60 + c.size(40)), c.pick(3, 5, 2), c.pick(1, 1, 2)
    sizes, first, last = (
        [40 + c.size(30), 23 + c.size(50)],
        c.pick("product", "codes", None),
        c.pick("product", "codes", None),
    )
    attrs = {"strides": [stride] * 2, "dilations": [c.pick(1, 1, 2), 1], "pads": c.numbers(4, 0, taps - 1)}
    if first == "product":
        y = c.b.op("silu", _convolution(c, c.input([batch, inputs := c.size(30), *sizes]), inputs, channels, [1, 1]))
    elif first == "codes":
        y = c.b.op("dequantize", _codes(c, "int8", [batch, channels, *sizes]), np.float32(2**-6), np.int8(3))
    else:
        y = c.input([batch, channels, *sizes])
    shape = [batch, channels, *_counts(sizes, [taps] * 2, attrs)]
    if first == last == "codes":  # The sums are exact, so that no rounding can fall the other way.
        y = c.b.op("conv", y, np.float32(c.rng.integers(-3, 4, [channels, 1, taps, taps])), groups=channels, **attrs)
        return c.b.op("quantize", y, np.float32(2**-3), np.uint8(101))
    y = _convolution(c, y, 1, 1, [taps] * 2, channels, **attrs)
    if last == "product":
        y = _convolution(c, c.steps(y, shape, 1), channels, outputs := c.size(40), [1, 1])
        shape[1] = outputs
    return c.steps(y, shape, 2)


@family
def winograd(c):
    shape, outputs = [c.size(3), 15 + c.size(60), 12 + c.size(30), 12 + c.size(30)], 15 + c.size(60)
    attrs = {"pads": c.numbers(4, 0, 2), "strides": [1, 1], "dilations": [1, 1]}
    return _inner_layer(c, c.input(shape), shape, outputs, [3, 3], attrs)


@family
def winograd_strided_or_in_one_dim(c):
    kernel, strides, sizes = c.pick(
        ([3, 3], [2, 2], [50, 55]), ([3], [c.pick(1, 2)], [780]), ([1, 3], [1, 2], [4, 200])
    )
    shape, outputs = [c.size(2), 63 + c.size(30), *(n + c.size(12) for n in sizes)], 63 + c.size(30)
    attrs = {"pads": c.numbers(2 * len(kernel), 0, 2), "strides": strides, "dilations": [1] * len(kernel)}
    return _inner_layer(c, c.input(shape), shape, outputs, kernel, attrs)


def _inner_layer(c, x, shape, outputs, kernel, attrs):
    y = _convolution(c, x, shape[1], outputs, kernel, **attrs)
    y = _finished(c, y, [shape[0], outputs, *_counts(shape[2:], kernel, attrs)])
    return _convolution(c, y, outputs, 8, [1] * len(kernel))


def _finished(c, y, shape):
    """Often with the steps that kernels take in their registers: a residual, and then a simple activation."""
    if c.flip():
        y = c.b.op("add", y, c.given(_channels_last(c.values(shape))))
    if kind := c.pick(None, "relu", "hard_swish", "clip"):
        y = c.b.op(kind, y, *np.float32([-0.5, 1])[: 2 * (kind == "clip")])
    return c.steps(y, shape, 1)


def _channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1) if x.ndim > 1 else x


@family
def conv_of_parts(c):
    """Parts are read where they lie if their channels are innermost, and come in runs of 16 or more."""
    batch, sizes, run, outputs = c.size(2), [5 + c.size(30), 5 + c.size(30)], c.pick(16, 24, 17, 5), 15 + c.size(40)
    widths, taps = [run * c.size(3) for _ in range(1 + c.size(3))], c.pick(1, 3, 3, 2)
    parts = [c.values([batch, width + 3, *sizes]) for width in widths]
    x = c.b.op(
        "concat", *(c.given(x[:, 3:] if c.flip(0.1) else _channels_last(x)[:, 3:]) for x in parts), axis=c.pick(1, -3)
    )
    attrs = {"pads": c.numbers(4, 0, taps - 1), "strides": [c.pick(1, 1, 2)] * 2, "dilations": [1, 1]}
    return [_inner_layer(c, x, [batch, sum(widths), *sizes], outputs, [taps] * 2, attrs) for _ in range(c.size(2))]


@family
def conv_transpose(c):
    rank, groups, inputs, outputs = c.pick(1, 2, 2, 3), c.pick(1, 1, 2), c.size(40), c.size(40)
    kernel, attrs, sizes = _window(c, rank, 4)
    if c.flip(0.3):
        attrs = {"strides": kernel}
    elif c.flip(0.3):
        attrs["output_padding"] = [int(c.rng.integers(min(max(n, 1), 3))) for n in attrs["strides"]]
    x, w = (
        c.input([c.size(2), inputs * groups, *(n + 4 for n in sizes)]),
        c.product_weight([inputs * groups, outputs, *kernel], scale=0.2),
    )
    y = c.b.op("conv_transpose", x, w, c.pick(None, c.weight([outputs * groups])), groups=groups, **attrs)
    return c.steps(y, [1, outputs * groups, *[1] * rank])


@family
def linear(c):
    rows, depth, columns, transposed = (
        [c.size(3), c.size(130)][c.pick(0, 1, 1, 2) :],
        c.size(1000),
        c.size(500),
        c.flip(),
    )
    w = c.product_weight([columns, depth] if transposed else [depth, columns], 0.15 * bool(rows), scale=depth**-0.5)
    return c.steps(c.b.op("matmul", c.input([*rows, depth]), w, transpose_b=transposed), [*rows, columns])


@family
def batched(c):
    leading, rows, depth, columns = [c.size(3), c.size(5)], c.size(70), c.size(450), c.size(100)
    flips = {"transpose_a": c.flip(0.3), "transpose_b": c.flip(0.3)}
    stacks = [[c.pick(n, n, 1) for n in leading][c.pick(0, 0, 1, 2) :] for _ in flips]
    a = c.input(stacks[0] + [rows, depth][:: 1 - 2 * flips["transpose_a"]], scale=depth**-0.5)
    b = c.weight(stacks[1] + [depth, columns][:: 1 - 2 * flips["transpose_b"]], 0.8)
    return c.steps(c.b.op("matmul", a, b, **flips), [*leading, rows, columns])


@family
def attention(c):
    batch, heads, queries, keys, width = c.size(2), c.size(5), c.size(90), c.size(300), c.size(70)
    shared = c.pick(heads, 1)
    q, k = c.input([batch, heads, queries, width]), c.input([batch, shared, width, keys])
    v, mask = c.input([batch, shared, keys, c.size(70)]), None
    if c.flip(0.7):
        mask = c.values([c.pick(n, 1) for n in (batch, heads, queries, keys)][c.pick(0, 0, 2, 3) :])
        mask[mask < -1], mask[mask > 0] = c.pick(-np.inf, -1e9), 0
        mask = c.given(mask)
    return c.b.op("_attention", q, k, v, mask, scale=width**-0.5, replaces=c.flip(0.3), zero_nan=c.flip())


def _shape(c, least_rank=1):
    rank = int(c.rng.integers(least_rank, 6))
    return [c.size(round(30000 ** (1 / rank)) + 3) for _ in range(rank)]


@family
def chain(c):
    shape = _shape(c, 0)
    x = c.input([c.pick(n, n, n, 1) for n in shape], positive=True)
    return c.steps(c.b.op(c.pick("sqrt", "rsqrt", "reciprocal", "exp"), x), shape, 12)


@family
def aligned(c):
    shape = _shape(c, 2)
    axis = int(c.rng.integers(len(shape)))
    other = c.weight(shape[axis : axis + c.pick(1, 2)], 0.5, positive=True)
    y = c.b.op(c.pick("add", "sub", "mul", "div"), c.input(shape), other, axis=c.number(axis, axis))
    layout = c.pick("nchw", "nhwc")
    vectors = [c.weight([shape[1 if layout == "nchw" else -1]], 0, positive=True) for _ in range(4)]
    return c.b.op("batch_norm", y, *vectors, layout=layout)


@family
def softmax(c):
    shape = _shape(c)
    axis = c.number(-len(shape), len(shape) - 1)
    return c.b.op(c.pick("softmax", "log_softmax"), c.input(shape, scale=c.pick(1, 30)), axis=axis, flatten=c.flip(0.2))


@family
def norm(c):
    shape = _shape(c)
    shape[-1] += 3
    axis = int(c.rng.integers(len(shape)))
    vectors = [c.pick(None, c.weight([int(np.prod(shape[axis:]))], 0)) for _ in range(2)]
    x = c.input(shape, positive=c.flip())
    if c.flip():
        return c.b.op("rms_norm", x, vectors[0], axis=c.number(axis, axis))
    return c.b.op("layer_norm", x, *vectors, axis=c.number(axis, axis) - c.pick(0, len(shape)))


@family
def group_norm(c):
    groups = c.size(6)
    channels, space, layout = groups * c.size(9), [3 + c.size(40), c.size(20)][: c.pick(1, 2)], c.pick("nchw", "nhwc")
    x = c.input([2, channels, *space] if layout == "nchw" else [2, *space, channels])
    vectors = [c.pick(None, c.weight([channels])) for _ in range(2)]
    y = c.b.op("group_norm", x, *vectors, groups=c.pick(None, c.number(groups, groups)), layout=layout)
    return c.pick(Case.steps, _finished)(c, y, [2, channels, *space]) if layout == "nchw" else y


@family
def reduce(c):
    shape = _shape(c)
    axes = [c.number(axis, axis) for axis in range(len(shape)) if c.flip()]
    x, attrs = c.input(shape), {"empty_axes": c.pick("all", "none"), "keepdims": c.flip()}
    return [c.b.op(f"reduce_{kind}", x, c.pick(axes, axes, None), **attrs) for kind in ("sum", "mean", "max")]


@family
def adaptive_pool(c):
    return pool(c, "adaptive")


@family
def pool(c, form=None):
    rank, layout, mode = c.pick(1, 2, 2, 3), c.pick("nchw", "nchw", "nhwc"), c.pick("max", "avg")
    (kernel, attrs, sizes), channels = _window(c, rank, 4), c.size(70)
    form = form or c.pick("window", "window", "global")
    if form == "adaptive":
        sizes = [n * cells for n, cells in zip(sizes, kernel, strict=True)]
    x = c.input([2, channels, *sizes] if layout == "nchw" else [2, *sizes, channels])
    if form != "window":
        return c.b.op(f"{form}_pool", x, *[kernel] * (form == "adaptive"), mode=mode, layout=layout)
    attrs |= {
        "rounding": c.pick("floor", "ceil", "ceil_always"),
        "padding": c.pick("explicit", "explicit", "same_lower"),
    }
    attrs |= {"count_padding": c.flip()} if mode == "avg" else {}
    return c.b.op(f"{mode}_pool", x, kernel=kernel, layout=layout, **attrs)


@family
def recurrent(c):
    kind, steps, batch, inputs, hidden = c.pick("lstm", "gru"), c.size(9), c.size(9), c.size(40), c.size(70)
    rows = hidden * (4 if kind == "lstm" else 3)
    weights = [c.weight([rows, n], scale=n**-0.5) for n in (inputs, hidden)]
    biases = [c.pick(None, c.weight([rows])) for _ in range(2)]
    lengths = c.pick(None, c.given(np.array(c.numbers(batch, 0, steps)).astype(c.pick("int32", "int64"))))
    states = [c.pick(None, c.weight([batch, hidden], 0.8)) for _ in range(1 + (kind == "lstm"))]
    attrs = {"gates": c.pick("zrh", "rzh"), "linear_before_reset": c.flip()}
    attrs = {"gates": c.pick("iofc", "ifco")} if kind == "lstm" else attrs
    operands = c.input([steps, batch, inputs]), *weights, *biases, lengths, *states
    return c.b.ops(kind, *operands, outputs=1 + len(states), reverse=c.flip(), **attrs)


def _of_any_dtype(c, dtype, shape):
    return c.given(c.laid_out(c.values(shape, 50).astype(np.int64).astype(dtype)))


@family
def concat(c):
    shape, dtype = _shape(c), c.pick("float32", "float32", "int64", "uint8", "float16")
    axis = int(c.rng.integers(len(shape)))
    parts = [_of_any_dtype(c, dtype, [*shape[:axis], c.size(9), *shape[axis + 1 :]]) for _ in range(c.size(4))]
    return c.b.op("concat", *parts, axis=c.number(axis, axis) - c.pick(0, len(shape)))


@family
def reshape(c):
    factors = [c.pick(1, 2, 3, 5, 8) for _ in range(6)]

    def grouped():
        return [int(np.prod(part)) for part in np.split(factors, np.sort(c.rng.integers(0, 7, c.pick(0, 1, 2, 4))))]

    x, shape = _of_any_dtype(c, c.pick("float32", "int64", "bool"), grouped()), grouped()
    shape[c.rng.integers(len(shape))] = c.number(-1, -1)
    return c.b.op("reshape", x, shape, allow_zero=c.flip())


@family
def views(c):
    shape = _shape(c, 2)
    x, axis = _of_any_dtype(c, c.pick("float32", "int64"), shape), int(c.rng.integers(len(shape)))
    sliced = c.b.op("slice", x, *c.pick(([0], [99], [axis], [2]), ([-1], [-99], [axis], [c.number(-3, -1)])))
    picked = c.b.op("gather", sliced, np.array(c.number(-1, 0)), axis=c.number(axis, axis))
    wider = c.b.op("unsqueeze", picked, [c.number(0, 1)])
    spread = c.b.ops("unstack", c.b.op("expand", picked, [2, *[1] * len(shape)]), outputs=2)
    return (
        *spread,
        *c.b.ops("split", c.b.op("concat", wider, wider), outputs=2, count=2),
        c.b.op("squeeze", wider),
        sliced,
    )


@family
def pad(c):
    shape, mode = _shape(c), c.pick("constant", "reflect", "edge", "wrap")
    widths = [c.number(0, min(n - 1, 4) if mode in ("reflect", "wrap") else 3) for n in shape * 2]
    return c.b.op("pad", c.input(shape), widths, c.pick(None, np.float32(-1.5)), mode=mode)


@family
def resize(c):
    shape, layout = [c.size(2), c.size(40), c.size(30), c.size(30)], c.pick("nchw", "nhwc")
    scales = np.array([1, 1, c.pick(1, 2, 1.7, 3), c.pick(2, 4, 1.3)], np.float32)
    operands = c.pick([scales], [None, [*shape[:2], *c.numbers(2, 1, 50)]])
    attrs = {
        "mode": c.pick("nearest", "linear", "cubic"),
        "coordinates": c.pick("half_pixel", "asymmetric", "align_corners"),
    }
    x = c.input(shape if layout == "nchw" else [shape[0], *shape[2:], shape[1]])
    return c.b.op("resize", x, *operands, antialias=c.flip(0.2), layout=layout, **attrs)


def _codes(c, dtype, shape, varying=1.0):
    """Codes of 8 or 7 bits: any; only the extreme ones, whose products would saturate a 16-bit sum; or, as in trained
    weights, mostly small ones."""
    values, (low, high) = c.values(shape), c.pick((-128, 127), (-128, 127), (-64, 64), (-65, 65))
    codes = np.where(values > 0, high, low) if c.flip(0.3) else c.rng.integers(low, high + 1, values.shape)
    if c.flip(0.4):
        codes = np.where(c.rng.random(values.shape) < 0.04, codes, codes // 4)
    codes = codes + 128 * (dtype == "uint8")
    array = c.laid_out(np.asarray(codes).astype(dtype))
    return c.given(array) if c.flip(varying) else c.b.constant(array)


def _zero(c, dtype, shape=(), varying=0.0):
    return c.pick(None, _codes(c, dtype, shape, varying), _codes(c, dtype, shape, varying))


def _after_sums(c, sums, shape, axis):
    """The scales are powers of two, so that no rounding can fall the other way."""
    if c.flip(0.3):
        return sums
    if c.flip(0.3):
        return c.steps(c.b.op("affine", c.b.op("cast", sums, dtype="float32"), scale=2.0**-17), shape, 2)
    scales = np.float32(2.0 ** c.rng.integers(-17, -14, c.pick((), shape[axis])))
    y = c.b.op("dequantize", sums, scales, axis=axis)
    for _ in range(c.pick(0, 1, 2)):
        dtype, scale = c.pick("uint8", "int8"), np.float32(2.0**-4)
        codes = c.b.op("quantize", y, scale, zero := _codes(c, dtype, (), 0))
        y = c.b.op("_add_codes", c.b.op("dequantize", codes, scale, zero), _codes(c, dtype, shape), scale, zero)
    last = c.pick(y, c.b.op("relu", y))
    return c.pick(y, c.b.op("quantize", last, np.float32(2.0**-3), _codes(c, c.pick("uint8", "int8"), (), 0)))


@family
def integer_matmul(c):
    rows, depth, columns = [c.size(3), c.size(130)][c.pick(0, 1, 1) :], c.size(1000), c.size(1100)
    a, b = c.pick("uint8", "int8"), c.pick("uint8", "int8")
    zeros = _zero(c, a, (), 0.5), _zero(c, b, c.pick((), [columns]))
    sums = c.b.op("integer_matmul", _codes(c, a, [*rows, depth]), _codes(c, b, [depth, columns], 0.1), *zeros)
    if c.flip(0.3):
        sums = c.b.op("add", sums, c.rng.integers(-9999, 9999, columns).astype(np.int32))
    return _after_sums(c, sums, [*rows, columns], -1)


@family
def integer_conv(c):
    rank, batch, groups, inputs, outputs = c.pick(1, 2, 2, 3), c.size(2), c.pick(1, 1, 2), 1 + c.size(40), c.size(80)
    (kernel, attrs, sizes), a, b = _window(c, rank, 3), c.pick("uint8", "int8"), c.pick("uint8", "int8")
    x, w = _codes(c, a, [batch, inputs * groups, *sizes]), _codes(c, b, [outputs * groups, inputs, *kernel], 0.1)
    zeros = _zero(c, a, (), 0.5), _zero(c, b, c.pick((), [outputs * groups]))
    bias = c.pick(None, c.rng.integers(-9999, 9999, outputs * groups).astype(np.int32))
    sums = c.b.op("integer_conv", x, w, *zeros, bias, groups=groups, **attrs)
    return _after_sums(c, sums, [batch, outputs * groups, *_counts(sizes, kernel, attrs)], 1)


@family
def integer_winograd(c):
    batch, inputs, outputs, sizes = (
        c.size(2),
        c.pick(32, 48, 80, 512),
        31 + c.size(70),
        [2 + c.size(20), 2 + c.size(30)],
    )
    attrs = {"pads": c.numbers(4, 0, 2), "strides": [1, 1], "dilations": [1, 1]}
    a, b = c.pick("uint8", "int8"), c.pick("uint8", "int8")
    x, w = _codes(c, a, [batch, inputs, *sizes]), _codes(c, b, [outputs, inputs, 3, 3], 0.1)
    bias = c.pick(None, c.rng.integers(-9999, 9999, outputs).astype(np.int32))
    sums = c.b.op("integer_conv", x, w, _zero(c, a, (), 0.5), _zero(c, b, c.pick((), [outputs])), bias, **attrs)
    return _after_sums(c, sums, [batch, outputs, *_counts(sizes, [3, 3], attrs)], 1)


@family
def quantization(c):
    shape, dtype, scale = _shape(c, 0), c.pick("uint8", "int8"), np.float32(c.rng.uniform(0.01, 0.1))
    x = c.values(shape)
    x[x > 2.5], x[x < -2.5] = c.pick(np.nan, np.inf, 1e30), -np.inf
    zero = _codes(c, dtype, (), 0)
    there = c.b.op("quantize", c.given(x), scale, zero)
    back = c.b.op("dequantize", _codes(c, dtype, shape), scale, zero)
    return there, back, *c.b.ops("dynamic_quantize", c.input(shape, positive=c.flip(0.2)), outputs=3)


@family
def halves(c):
    half, x = c.pick("float16", "bfloat16"), c.values(_shape(c, 0), scale=c.pick(1, 1e-5, 100))
    return c.b.op("cast", c.given(x), dtype=half), c.b.op("cast", c.given(c.laid_out(x.astype(half))), dtype="float32")


@family
def trees(c):
    features, targets = c.size(20), c.size(9)
    forest = random_forest(c.rng, c.size(40), features, targets, c.pick(1, targets, c.size(targets)))
    x = c.input([c.size(300), features])
    return c.b.op("tree_ensemble", x, **forest, aggregate=c.pick("sum", "mean", "min", "max"))


def _boxes(c, *shape):
    """On a coarse grid, so that many overlaps are equal to a threshold. Some are the wrong way round."""
    corners = c.values([*shape, 4], scale=c.pick(1, 4))
    if corners.shape[-1:] == (4,) and c.flip(0.7):
        corners[..., 2:] = corners[..., :2] + np.abs(corners[..., 2:]) * 2
    if c.wild and corners.size and c.flip(0.2):
        corners.flat[c.rng.integers(corners.size)] = c.pick(np.nan, np.inf, 1e30)
    return c.given(np.round(corners, c.pick(0, 3), out=corners))


def _scores(c, *shape):
    scores = c.values(shape)
    scores[scores > 2.5] = c.pick(np.nan, np.inf)
    return c.given(np.round(scores, c.pick(1, 4), out=scores))


@family
def non_max_suppression(c):
    batch, classes, count = c.size(3), c.size(5), c.size(150)
    limits = [c.number(0, 40), np.float32(c.pick(0, 0.25, 0.5, 0.7)), c.pick(None, np.float32(c.pick(-0.5, 0, 1, 9)))]
    operands = _boxes(c, batch, count), _scores(c, batch, classes, count), *limits[: c.pick(1, 2, 3, 3, 3)]
    return c.b.op("non_max_suppression", *operands, centered=c.flip())


@family
def multiclass_nms(c):
    counts, classes = np.int32([c.size(150) for _ in range(c.size(3))]), c.size(5)
    if c.flip():
        operands = _boxes(c, len(counts), counts[0]), _scores(c, len(counts), classes, counts[0])
    else:
        operands = _boxes(c, counts.sum(), classes), _scores(c, counts.sum(), classes), c.pick(None, counts)
    attrs = {"score_threshold": c.pick(-0.5, 0.1, 9.0), "iou_threshold": c.pick(0.25, 0.5, 0.8), "eta": c.pick(1, 0.9)}
    attrs |= {name: c.pick(-1, c.number(0, 40)) for name in ("per_class", "per_image")}
    return c.b.ops("multiclass_nms", *operands, **attrs, background=c.number(-1, 1), inclusive=c.flip(), outputs=4)
