"""A convolution reads the parts of a concatenation where they lie."""

import numpy as np
import pytest

from graphrt.runtime.profile import profile
from tests.native.test_units import convolved
from tests.passes.test_halves import model_of, needs_native, normal, steps_of

pytestmark = needs_native
X = np.moveaxis(normal(2, 9, 11, 32), -1, 1)


def joined(b, x, axis=1):
    return b.op("concat", x, b.op("relu", x), x, axis=axis)


@pytest.mark.parametrize("taps", [1, 3])
def test_two_convolutions_take_the_parts(taps):
    weights = {name: normal(20, 96, taps, taps, scale=0.05) for name in "ab"}

    def formula(b, x, *weights):
        whole = joined(b, x)
        return b.op("sub", *(b.op("conv", whole, w, pads=[taps // 2] * 4) for w in weights))

    model, whole = model_of(formula, X, weights), np.concatenate([X, np.maximum(X, 0), X], 1, dtype=float)
    assert "concat" not in [op.kind for op, _ in steps_of(model, X)]
    want = convolved(whole, weights["a"]) - convolved(whole, weights["b"])
    np.testing.assert_allclose(model.run({"x": X})["y"], want, atol=1e-5)
    rows = profile(model.program, model.params, model._options, {"x": X}, 1).rows
    assert sum(row.flops for row in rows) == 2 * 2 * want.size * 96 * taps**2
    assert [row.kind.partition("+")[0] for row in rows if row.flops] == ["conv", "conv"]


@pytest.mark.parametrize("case", ["another axis", "fetched", "groups", "also added"])
def test_a_concatenation_that_is_needed_whole_is_made(case):
    inputs, groups = {"another axis": (32, 1), "groups": (48, 2)}.get(case, (96, 1))
    w = normal(96, inputs, 1, 1, scale=0.1)

    def formula(b, x, w):
        whole = joined(b, x, 2 if case == "another axis" else 1)
        if case == "fetched":
            b.output("whole", whole)
        y = b.op("conv", whole, w, groups=groups)
        return b.op("add", y, whole) if case == "also added" else y

    model = model_of(formula, X, {"w": w})
    assert "concat" in [op.kind for op, _ in steps_of(model, X)]
    plain = model_of(formula, X, {"w": w}, optimize=False, executor="compiled")
    np.testing.assert_allclose(model.run({"x": X})["y"], plain.run({"x": X})["y"], atol=1e-5)
