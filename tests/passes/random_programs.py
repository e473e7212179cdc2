"""Random programs, rich in what the optimiser rewrites and in near misses of it."""

import numpy as np

import graphrt
from tests.passes.formulas import ELEMENTWISE_AND_NORMS, Value, Writer


class RandomProgram:
    """Each step reads earlier values, whose shapes are tracked here, and adds a few ops."""

    def __init__(self, seed, steps=9, formulas=0.15):
        self.rng, self.b, self.params = np.random.default_rng(seed), graphrt.Builder(), {}
        space = self.rng.integers(6, 12, self.pick(1, 2, 2, 2, 2, 3)).tolist()
        shape = (self.pick(1, 2, 3), self.pick(3, space[0], 16), *space)  # Equal sizes hide no mixed-up axis.
        self.inputs = {"x": self.rng.standard_normal(shape, np.float32)}
        self.values = [(self.b.input("x", None, "float32"), shape)]
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for index in range(steps):
            step = self.step_conv if index % 3 == 0 else self.pick(*kinds)
            step = self.formula if index % 3 and self.rng.random() < formulas else step
            self.values.append(step(*self.pick(*self.values[-2:], self.values[-1])))
        read = {name for op in self.b.build().ops for name in op.inputs}
        for index, (name, _) in enumerate(self.values[1:]):
            if name not in read or self.rng.random() < 0.1:
                self.b.output(f"y{index}", name)
        self.program = self.b.build()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def each(self, count, *options):
        return [self.pick(*options) for _ in range(count)]

    def weight(self, shape, scale=1.0, offset=0.0):
        """A parameter, a constant, or an input, of which the optimiser does not even know the rank."""
        array, name = (self.rng.uniform(-1, 1, shape) * scale + offset).astype(np.float32), f"w{self.rng.random()}"
        kind = self.pick(*["param"] * 6, "constant", "input")
        if kind == "constant":
            return self.b.constant(array)
        (self.params if kind == "param" else self.inputs)[name] = np.asarray(array)
        return self.b.param(name, shape, "float32") if kind == "param" else self.b.input(name, None, "float32")

    def formula(self, x, shape):
        """One that fusion knows, or a near miss of it."""
        spoil = self.pick("", "", "axis", "parameter"), self.pick(0, 1)
        w = Writer(spoil=spoil, seed=self.rng.integers(99), builder=self.b, params=self.params)
        return self.pick(*self.pick(*ELEMENTWISE_AND_NORMS.values()))(w, Value(w, x), shape[-1]).name, shape

    def step_conv(self, x, shape):
        rank, channels = len(shape) - 2, shape[1]
        groups = self.pick(1, 1, 1, channels, 2 - channels % 2)
        outputs = groups * self.pick(1, 2) if groups > 2 else self.pick(4, 6, 16)
        kernel = self.pick([1] * rank, [3] * rank, self.each(rank, 1, 2, 3))
        strides, dilations = self.pick([1] * rank, self.each(rank, 1, 2)), self.pick([1] * rank, self.each(rank, 1, 2))
        reach = np.multiply(np.subtract(kernel, 1), dilations)
        before, after = self.rng.integers(0, 2, rank), (reach + 1) // 2
        before = np.maximum(before, reach + 1 - after - shape[2:])
        w = self.weight((outputs, channels // groups, *kernel), (np.prod(kernel) * channels / groups / 3) ** -0.5)
        bias = self.pick(None, self.weight((outputs,)))
        attrs = {"strides": strides, "dilations": dilations, "groups": groups, "pads": [*before, *after]}
        space = (shape[2:] + before + after - reach - 1) // strides + 1
        result = self.b.op("conv", x, w, bias, **attrs), (shape[0], outputs, *space.tolist())
        if self.rng.random() < 0.2:
            self.values.append(result)  # A second reader forbids folding the batch norm.
        return self.step_batch_norm(*result) if self.rng.random() < 0.5 else result

    def step_conv_transpose(self, x, shape):
        rank, groups = len(shape) - 2, self.pick(1, 1, shape[1])
        kernel, strides, before = self.each(rank, 2, 3, 4), self.each(rank, 1, 2), self.each(rank, 0, 1)
        extra, outputs = [self.pick(0, stride - 1) for stride in strides], self.pick(1, 3)
        w, bias = self.weight((shape[1], outputs, *kernel), 0.3), self.weight((outputs * groups,))
        attrs = {"strides": strides, "pads": before + [0] * rank, "output_padding": extra, "groups": groups}
        space = np.subtract(shape[2:], 1) * strides + kernel - before + extra
        return self.b.op("conv_transpose", x, w, bias, **attrs), (shape[0], outputs * groups, *space.tolist())

    def step_batch_norm(self, x, shape):
        scale, bias = self.weight(shape[1:2]), self.weight(shape[1:2])
        mean, variance = self.weight(shape[1:2]), self.weight(shape[1:2], 0.5, 1)
        return self.b.op("batch_norm", x, scale, bias, mean, variance, epsilon=0.1), shape

    def step_unary(self, x, shape):
        kind = self.pick("relu", "gelu", "tanh", "hard_swish", "identity", "softmax", "group_norm", "clip", "prelu")
        extra = {"clip": [None, self.weight((), 0.1, 1)], "prelu": [self.weight(shape[self.pick(1, -1) :])]}
        return self.b.op(kind, x, *extra.get(kind, [])), shape

    def step_binary(self, x, shape):
        start = self.rng.integers(len(shape) + 1)
        stop = self.pick(len(shape), self.rng.integers(start, len(shape) + 1))
        other = self.weight(tuple(self.pick(n, n, 1) for n in shape[start:stop]))
        axis = -1 if stop == len(shape) else int(start)
        return self.b.op(
            self.pick("add", "sub", "mul", "maximum"), *self.pick((x, other), (other, x)), axis=axis
        ), shape

    def step_residual(self, x, shape):
        return self.b.op("sub", x, self.pick(*(name for name, other in self.values if other == shape))), shape

    def step_gate(self, x, shape):
        axes = self.pick(list(range(2, len(shape))), [1], [-1], [0, -2])
        reduced = self.b.op(self.pick("reduce_mean", "reduce_max"), x, axes, keepdims=True)
        gate = self.pick(reduced, self.b.op("global_pool", x, mode="avg"), self.b.op("reduce_mean", x, [0]))
        return self.b.op("mul", x, self.b.op("add", gate, self.b.scalar(0.5, like=x))), shape

    def step_pool(self, x, shape):
        rank = len(shape) - 2
        kernel, strides = self.each(rank, 2, 3), self.each(rank, 1, 2)
        y = self.b.op(self.pick("max_pool", "avg_pool"), x, kernel=kernel, strides=strides, padding="same_upper")
        return y, (*shape[:2], *(-(-n // stride) for n, stride in zip(shape[2:], strides, strict=True)))

    def step_resize(self, x, shape):
        scales = np.array([1] * (len(shape) - 1) + [2], np.float32)
        return self.b.op("resize", x, scales, mode=self.pick("nearest", "linear")), (*shape[:-1], shape[-1] * 2)

    def step_concat(self, x, shape):
        axis = int(self.rng.integers(1 - len(shape), len(shape)))
        y = self.b.op("concat", x, self.pick(self.b.op("neg", x), self.weight(shape)), axis=axis)
        if self.rng.random() < 0.5:
            return self.b.op("sub", *self.b.ops("split", y, axis=axis, count=2, outputs=2)), shape
        return y, tuple(n * (1 + (at == axis % len(shape))) for at, n in enumerate(shape))

    def step_pad(self, x, shape):
        pads = self.rng.integers(0, 2, (2, len(shape)))
        y = self.b.op("pad", x, pads.ravel(), mode=self.pick("constant", "edge"))
        return y, tuple((pads.sum(0) + shape).tolist())

    def step_transpose(self, x, shape):
        perm = self.rng.permutation(len(shape)).tolist()
        return self.b.op("transpose", x, perm=perm), tuple(shape[axis] for axis in perm)

    def step_matmul(self, x, shape):
        width, flipped = self.pick(5, 8), self.pick(False, True)
        w = self.weight(self.pick((), shape[-3:-2]) + (shape[-1], width)[:: -1 if flipped else 1], 0.4)
        return self.b.op("matmul", x, w, transpose_b=flipped), (*shape[:-1], width)
