"""Random networks for precision="bfloat16". Every value is a small integer, so no rounding may change one."""

import numpy as np


def rounded_network(c):
    """Each layer reads the last value, and now and then earlier ones."""
    c.unit, rank = c.pick("dots", "dots", "tiles"), c.pick(2, 2, 2, 2, 1, 3)
    sizes = [2 + c.size([300, c.pick(20, 70), 7][rank - 1]) for _ in range(rank)]
    shape = [c.size(2), c.pick(3, 3, _channels(c)), *sizes]
    values = [(c.given(c.laid_out(np.float32(c.rng.integers(-3, 4, shape)))), shape)]
    for _ in range(3 + c.size(5)):
        layer = c.pick(_conv, _conv, _conv, _depthwise, _depthwise, _picked, _joined, _bottleneck)
        values.append(layer(c, values))
    return [_conv(c, values)[0], *[c.pick(*values[1:])[0]] * c.flip(0.2)]


def rounded_winograd(c):
    c.unit, shape = "dots", [c.size(2), c.pick(128, 130, 129), 9 + c.size(12), 9 + c.size(12)]
    values = [(c.given(c.laid_out(np.float32(c.rng.integers(-3, 4, shape)))), shape)]
    for outputs in (c.pick(128, 142), c.pick(128, 150, 131)):
        values.append(_layer(c, values, outputs, 3, 1, 1, c.pick(1, 1, 0, 2)))
    return _conv(c, values)[0]


def rounded_matrices(c):
    c.unit, rows, widths = c.pick("dots", "tiles"), [c.size(3), c.size(90)], [47 + c.size(150) for _ in range(3)]
    x = y = c.given(c.laid_out(np.float32(c.rng.integers(-3, 4, [*rows, widths[0]]))))
    for inputs, outputs in zip(widths, [*widths[1:], widths[0]], strict=True):
        w, flipped = _sparse(c, [outputs, inputs]), c.flip()
        y = _bounded(c, c.b.op("matmul", y, _param(c, w if flipped else w.T), transpose_b=flipped))
    return c.b.op("add", y, x)


def _channels(c):
    return c.pick(16, 24, 64, 72, 96, 2 * c.size(50), c.size(80))


def _param(c, array):
    name = c.b.param(f"w{len(c.params)}", array.shape, "float32")
    c.params[name] = np.float32(array)
    return name


def _sparse(c, shape):
    """An output has a few terms, so that most sums lie inside the bounds."""
    return c.rng.choice([-1, 1], shape) * (c.rng.random(shape) * np.prod(shape[1:]) < 4)


def _bounded(c, y):
    """Sometimes with a step that no kernel takes in its registers."""
    y = c.b.op("clip", y, np.float32(c.pick(-3, 0)), np.float32(3))
    return c.b.op("abs", y) if c.flip(0.2) else y


def _layer(c, values, outputs, taps, stride, groups, pad):
    x, (batch, inputs, *sizes) = values[-1]
    rank = len(sizes)
    w, bias = _param(c, _sparse(c, [outputs, inputs // groups, *[taps] * rank])), c.rng.integers(-1, 2, outputs)
    attrs = {"strides": [stride] * rank, "pads": [pad] * 2 * rank, "groups": groups}
    y = c.b.op("conv", x, w, _param(c, bias) if c.flip() else None, **attrs)
    shape = [batch, outputs, *((n + 2 * pad - taps) // stride + 1 for n in sizes)]
    if (residuals := [name for name, other in values if other == shape]) and c.flip(0.7):
        y = c.b.op("add", *c.rng.permutation([y, c.pick(*residuals)]).tolist())
    return _bounded(c, y), shape


def _conv(c, values):
    inputs, taps = values[-1][1][1], c.pick(1, 1, 3, 3, c.pick(2, 5))
    groups = 2 if inputs % 2 == 0 and c.flip(0.15) else 1
    outputs = c.pick(inputs, _channels(c) * groups)
    return _layer(c, values, outputs, taps, c.pick(1, 1, 1, 2), groups, taps // 2)


def _depthwise(c, values):
    channels, taps = values[-1][1][1], c.pick(3, 3, 5, c.pick(2, 7))
    return _layer(c, values, channels, taps, c.pick(1, 1, 2), channels, taps // 2)


def _bottleneck(c, values):
    values.append(_layer(c, values[-1:], c.pick(96, 128, 70), 1, 1, 1, 0))
    wide = _depthwise(c, [values.pop()])
    return _layer(c, [*values, wide], values[-1][1][1], 1, 1, 1, 0)


def _picked(c, values):
    x, (batch, channels, *sizes) = values[-1]
    if channels > 1 and c.flip():
        first = c.pick(channels // 2, 1, 2 if channels > 2 else 1)
        return c.b.op("slice", x, [first], [channels], [1]), [batch, channels - first, *sizes]
    rank, stride = len(sizes), c.pick(1, 2)
    if channels % 2 == 0 and c.flip() and len(values) > 1:
        return c.b.op("resize", x, np.float32([1] * (rank + 1) + [2])), [batch, channels, *sizes[:-1], 2 * sizes[-1]]
    y = c.b.op("max_pool", x, kernel=[3] * rank, strides=[stride] * rank, pads=[1] * 2 * rank)
    return y, [batch, channels, *((n - 1) // stride + 1 for n in sizes)]


def _joined(c, values):
    batch, _, *sizes = values[-1][1]
    parts = [value for value in values if value[1][2:] == sizes][-c.pick(2, 3) :]
    joined = c.b.op("concat", *(name for name, _ in parts), axis=1)
    return _conv(c, [*values, (joined, [batch, sum(shape[1] for _, shape in parts), *sizes])])


FAMILIES = [rounded_network, rounded_winograd, rounded_matrices]
