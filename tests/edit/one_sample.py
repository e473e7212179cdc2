"""Random programs for one sample, which use the batch's axis like any other."""

import numpy as np

import graphrt


class OneSample:
    def __init__(self, seed, steps=14):
        self.rng, b = np.random.default_rng(seed), graphrt.Builder()
        self.length = "length" if seed % 4 == 0 else 3
        x, self.ids = b.input("x", [1, self.length, 4], "float32"), b.input("ids", [1, 2], "int64")
        self.flag = b.input("flag", [], "bool")
        values = self.grown(b, {x: (1, 3, 4)}, steps, nested=False)
        for index, name in enumerate(list(values)[-3:]):
            b.output(f"y{index}", b.op("reshape", name, [1, -1]))
        self.program = b.build()

    def sample(self):
        x = self.rng.standard_normal((1, 3, 4), np.float32) + np.float32(self.rng.integers(-1, 2))
        return {"x": x, "ids": self.rng.integers(0, 50, (1, 2))}

    def grown(self, b, values, steps, nested):
        """`values` has the shape of each, and gains one at each step."""
        ways = [self.elementwise, self.broadcast, self.reduce, self.reshape, self.transpose, self.softmax, self.join]
        ways += [
            self.cut,
            self.product,
            self.fixed_lookup,
            self.sizes,
            *[self.lookup, self.branch, self.branch] * (not nested),
        ]
        for _ in range(steps):
            x = self.pick(list(values)[-3:])
            shape = values[x]
            if not shape:
                x, shape = b.op("reshape", x, [1]), (1,)
            y, shape = self.pick(ways)(b, x, shape, int(self.rng.integers(len(shape))))
            values[y] = tuple(shape)
        return values

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def weights(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def elementwise(self, b, x, shape, axis):
        weights = self.weights(*[n if self.rng.random() < 0.5 else 1 for n in shape[axis:]])
        return b.op("tanh", b.op(self.pick(["add", "mul", "maximum"]), x, weights)), shape

    def broadcast(self, b, x, shape, axis):
        total = b.op("reduce_max", x) if self.rng.random() < 0.5 else b.op("reduce_mean", x, [axis], keepdims=True)
        return b.op("sub", x, total), shape

    def reduce(self, b, x, shape, axis):
        return b.op("reduce_sum", x, [axis]), shape[:axis] + shape[axis + 1 :]

    def reshape(self, b, x, shape, axis):
        size = int(np.prod(shape))
        first = self.pick([n for n in (1, 2, 3) if size % n == 0])
        new = self.pick([(size,), (first, size // first), (size // first, 1, first), (1, first, size // first)])
        stated = [-1 if at == axis else n for at, n in enumerate(new)]
        return self.pick(
            [
                (b.op("reshape", x, stated), new),
                (b.op("unsqueeze", x, [axis]), (*shape[:axis], 1, *shape[axis:])),
                (b.op("squeeze", x), [n for n in shape if n != 1]),
                (b.op("flatten", x, start=axis), (*shape[:axis], int(np.prod(shape[axis:])))),
            ]
        )

    def transpose(self, b, x, shape, axis):
        order = self.rng.permutation(len(shape)).tolist()
        return b.op("transpose", x, perm=order), [shape[at] for at in order]

    def softmax(self, b, x, shape, axis):
        return self.pick([b.op("softmax", x, axis=axis), b.op("cumsum", x, axis), b.op("sort", x, axis=axis)]), shape

    def join(self, b, x, shape, axis):
        token = self.weights(*shape[:axis], 1, *shape[axis + 1 :])
        return b.op("concat", token, x, axis=axis), (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :])

    def cut(self, b, x, shape, axis):
        return b.op("slice", x, [-2], [99], [axis]), (*shape[:axis], min(shape[axis], 2), *shape[axis + 1 :])

    def product(self, b, x, shape, axis):
        if len(shape) > 1 and axis:
            return b.op("tanh", b.op("matmul", x, x, transpose_b=True)), (*shape[:-1], shape[-2])
        return b.op("matmul", x, self.weights(shape[-1], 2)), (*shape[:-1], 2)

    def fixed_lookup(self, b, x, shape, axis):
        return b.op("gather", x, -1, axis=axis), shape[:axis] + shape[axis + 1 :]

    def sizes(self, b, x, shape, axis):
        size = b.op("cast", self.pick([b.op("size", x), b.op("gather", b.op("shape", x), axis)]), dtype="float32")
        return b.op("add", b.op("expand", size, b.op("shape", x)), x), shape

    def lookup(self, b, x, shape, axis):
        indices = b.op("sub", b.op("mod", self.ids, 2 * shape[axis]), shape[axis])
        return b.op("gather", x, indices, axis=axis), (*shape[:axis], 1, 2, *shape[axis + 1 :])

    def branch(self, b, x, shape, axis):
        """On a setting, or on the sample's own data."""
        sides = {}
        for side in ("then", "otherwise"):
            inner = graphrt.Builder()
            last = list(self.grown(inner, {inner.input("x"): shape}, 2, nested=True))[-1]
            inner.output("y", inner.op("add", "x", inner.op("reduce_mean", last)))
            sides[side] = inner.build()
        own = b.op("equal", b.op("mod", b.op("reduce_sum", self.ids), 2), 0)
        return b.op("if", self.pick([self.flag, own]), x, **sides), shape
