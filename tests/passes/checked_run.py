"""Run a program op by op on NumPy, and hold each value against what type inference says of it."""

from collections import Counter

import numpy as np

from graphrt.ir import dtype_name
from graphrt.ir.inference import infer
from graphrt.ir.schema import SIGNATURES, attributes_of
from graphrt.ir.sizes import Symbol
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.table import KERNELS, Key


class CheckedRun:
    """Also the Context that kernels get. `tally` counts, by op kind, the results and what was left open of them."""

    mode, folder = "host", None

    def __init__(self, program, values):
        self.tally, self.stack, self.operands = Counter(), [], []
        with on_numpy(), np.errstate(all="ignore"):
            self.results = self.run(infer(program), [values.get(name) for name in program.arguments], {})

    def known(self, value):
        return np.asarray(value)

    def key(self):
        return np.array([1, 2], np.uint32)

    def call(self, program, args, step=0):
        inference, op, sizes = self.stack[-1]
        attribute = next(name for name, value in op.attrs.items() if value is program)
        return self.run(inference.inner(op, attribute), args, dict(sizes))

    def run(self, inference, args, sizes):
        env = dict(zip(inference.program.arguments, args, strict=True))
        for name, value in env.items():
            check(name, inference.facts[name], value, sizes)
        for op in inference.program.ops:
            self.stack.append((inference, op, sizes))
            self.operands.append([env.get(name) for name in op.inputs])
            context = [self] * SIGNATURES[op.kind].context
            results = KERNELS[op.kind][Key()](context + self.operands[-1], attributes_of(op))
            self.operands.pop()
            self.stack.pop()
            for name, value in zip(op.outputs, results if isinstance(results, tuple) else [results], strict=False):
                if name:
                    env[name] = np.asarray(value) if isinstance(value, np.generic) else value
                    check(op.label, inference.facts[name], env[name], sizes)
                    self.count(op.kind, inference.types[name], value)
        return [env[output.value] for output in inference.program.outputs]

    def count(self, kind, type_, value):
        if hasattr(value, "shape"):
            self.tally[kind, "results"] += 1
            self.tally[kind, "dtype"] += type_.dtype is None
            self.tally[kind, "rank"] += type_.shape is None
            self.tally[kind, "dims"] += None in (type_.shape or ())


def check(where, fact, value, sizes):
    """`sizes` has what each symbol has stood for so far."""
    if fact.holder:
        items = value if fact.holder == "sequence" else [] if value is None else [value]
        assert isinstance(items, list), where
        assert fact.item or not items, where
        for item in items:
            check(where, fact.item, item, sizes)
        return
    assert fact.dtype is None or fact.dtype == dtype_name(value.dtype), (where, fact, value.dtype)
    if fact.shape is not None:
        assert len(fact.shape) == value.ndim, (where, fact, value.shape)
        assert all(map(agrees, fact.shape, value.shape, [sizes] * value.ndim)), (where, fact, value.shape, sizes)
    if fact.values is not None:
        pairs = zip(fact.values, value.ravel().tolist(), strict=True)
        assert all(agrees(said, found, sizes) for said, found in pairs), (where, fact, value)


def agrees(said, found, sizes):
    if type(said) is not Symbol:
        return said is None or said == found
    if said.atoms and all(atom in sizes for atom in said.atoms):
        return found == said.factor * np.prod([sizes[atom] for atom in said.atoms])
    return sizes.setdefault(said, found) == found and (found >= 0 or not said.natural)
