"""XLA hands the neighbours of large reductions and products to a library whose casts and maxima differ from its own."""

import numpy as np
import pytest

import graphrt

X = np.random.default_rng(0).integers(0, 32, (64, 512)).astype(np.float32) / 8
W = np.random.default_rng(1).integers(0, 2, (512, 32)).astype(np.float32) / 16
PRODUCTS = {"matmul": {}, "einsum": {"equation": "mk,kn->mn"}}


def run(build, x, optimize):
    b = graphrt.Builder()
    b.output("y", build(b, b.input("x")))
    return graphrt.run_program(b.build(), {"x": x}, optimize=optimize)["y"]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(("x", "dtype"), [(X, "uint8"), (X - 2, "int8"), ((X * 800).astype(np.int32), "int8")])
def test_a_cast_before_a_sum_truncates_and_wraps(x, dtype, optimize):
    def build(b, x):
        return b.op("reduce_sum", b.op("cast", b.op("cast", x, dtype=dtype), dtype="float32"), [1])

    np.testing.assert_array_equal(run(build, x, optimize), x.astype(dtype).astype(np.float32).sum(1))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_cast_after_a_product_truncates(kind, optimize):
    found = run(lambda b, x: b.op("cast", b.op(kind, x, W, **PRODUCTS[kind]), dtype="int8"), X, optimize)
    np.testing.assert_array_equal(found, (X @ W).astype(np.int8))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_nan_survives_a_maximum_after_a_product_and_a_relu_before_a_sum(kind, optimize):
    def build(b, x):
        y = b.op("maximum", b.op(kind, x, W, **PRODUCTS[kind]), np.float32(1))
        return b.op("concat", y, b.op("reduce_sum", b.op("relu", x), [1], keepdims=True), axis=1)

    x = X.copy()
    x[3, 5] = np.nan
    found = run(build, x, optimize)
    assert np.isnan(found[3]).all() and np.isnan(found).sum() == found.shape[1]
