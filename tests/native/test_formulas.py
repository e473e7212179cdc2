"""A new elementwise op is one function: its body becomes a step of the native chains."""

import numpy as np
import pytest

import graphrt
from graphrt import native
from graphrt.cpu.emitted.formulas import formula_of
from graphrt.ir.facts import like_first
from graphrt.ir.schema import every_signature
from graphrt.kernels.arrays import nn, on_numpy, xp
from graphrt.kernels.table import KERNELS, Key, op
from tests.programs import steps_of

pytestmark = pytest.mark.skipif(not native.kernels, reason="there are no native kernels")
EDGES = np.array([0, -0.0, 1, -1, 3, -3, 1e-20, 50, -50, np.inf, -np.inf, np.nan], np.float32)
BODIES = {
    "squareplus": lambda x: (x + xp.sqrt(x * x + 4.0)) / 2,
    "shrink": lambda x: xp.where(x > 0.5, x - 0.5, xp.where(x <= -0.5, 0.5 + x, 0)),
    "gate": lambda x: 2 - x**3 * nn.sigmoid(1 / xp.clip(x, 0.5, 2)),
}


def as_chain(number, x):
    return native.kernels.Chain([("formula", number, 0, -1, None)], 0, 0, 0).run(x)


def test_the_formula_of_each_op_is_its_body():
    x, traced = np.concatenate([EDGES, np.linspace(-6, 6, 1001, dtype=np.float32)]), set()
    for kind, signature in every_signature().items():
        if (number := formula_of(kind, {})) is not None:
            traced.add(kind)
            with on_numpy():
                want = KERNELS[kind][Key()]([x], signature.defaults)
            np.testing.assert_allclose(as_chain(number, x), want, 1e-5, 1e-6, err_msg=kind)
    assert {"softsign", "hard_swish", "leaky_relu", "erf"} <= traced and not {"sin", "round", "cast"} & traced


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (70, 3), (5, 300), (33, 67)])
def test_a_new_op_joins_a_products_epilogue(name, rows, columns, registries):
    op(name=name, elementwise=True, types=like_first)(BODIES[name])
    rng, b = np.random.default_rng(0), graphrt.Builder()
    x, w = rng.standard_normal((rows, 9), np.float32), rng.standard_normal((9, columns), np.float32)
    b.output("y", b.op("neg", b.op(name, b.op("matmul", b.input("x", [None, 9], "float32"), w))))
    model = graphrt.Model(b.build(), {}, "cpu")
    with on_numpy():
        want = -BODIES[name](x.astype(float) @ w)
    np.testing.assert_allclose(model.run({"x": x})["y"], want, 1e-4, 1e-5)
    assert steps_of(model, {"x": x}) == [f"matmul+{name}+neg"]


def test_what_is_no_formula_is_refused():
    assert native.kernels.add_formula([("neg", 0, 0, -1)] * 25) is None
    for terms in ([("neg", 0, 1, -1)], [("add", 0, 0, 1)], [("add_uint8", 0, 0, 0)], [("formula", 0, 0, -1)]):
        with pytest.raises(ValueError):
            native.kernels.add_formula(terms)
    for number in (-1, 1023, 1024, np.nan):
        with pytest.raises(ValueError, match="no such step"):
            as_chain(number, EDGES)
