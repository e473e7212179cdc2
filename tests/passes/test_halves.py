"""float16 and bfloat16: arithmetic is float32 between casts, and products keep their weights in 16 bits."""

import jax
import numpy as np
import pytest

import graphrt
from graphrt import native
from graphrt.ir import DTYPES
from graphrt.runtime.plan import plan_for

HALVES = ["float16", "bfloat16"]
EXECUTORS = ["direct", "compiled"]
needs_native = pytest.mark.skipif(not native.kernels, reason="the extension is not built")
RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32", scale=1.0):
    return (RNG.normal(size=shape) * scale).astype(DTYPES[dtype])


def model_of(formula, x, weights=None, **options):
    b, weights = graphrt.Builder(), weights or {}
    names = [b.param(name, array.shape, array.dtype) for name, array in weights.items()]
    b.output("y", formula(b, b.input("x", x.shape, x.dtype), *names))
    return graphrt.Model(b.build(), weights, "cpu", **options)


def run(formula, x, weights=None, **options):
    return model_of(formula, x, weights, **options).run({"x": x})["y"]


def steps_of(model, x):
    """Each op that a run calls, with the dtypes of its constant operands, after checking that products are native."""
    steps = []

    def observer(op, operands, call, is_native):
        def watched(*args):
            result = call(*args)
            assert op.kind not in ("_fused", "cast") or (is_native and result is not NotImplemented)
            return result

        steps.append((op, [item.dtype.name for item in operands if isinstance(item, np.ndarray)]))
        return watched

    plan = plan_for(model.program, {"x": x}, None, model._options, False)
    plan.bind(model.params, observer).run({"x": x}, 0, None, None)
    return steps


def unit_length(b, x):
    return b.op("div", x, b.op("sqrt", b.op("reduce_sum", b.op("reshape", b.op("mul", x, x), [-1]))))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_sum_beyond_float16_does_not_overflow(executor, optimize):
    x = normal(2, 64, dtype="float16", scale=300)
    y = run(unit_length, x, executor=executor, optimize=optimize)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, x / np.linalg.norm(x.astype(float)), rtol=5e-4, atol=1e-7)


def test_gradients_do_not_overflow_either():
    x, w = normal(64, dtype="float16", scale=300), np.ones(64, np.float16)
    model = model_of(lambda b, x, w: unit_length(b, b.op("mul", x, w)), x, {"w": w})
    got = jax.grad(lambda params: model.apply(params, {"x": x})["y"][0])({"w": w})["w"]
    unit = x / np.linalg.norm(x.astype(float))
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, unit[0] * (np.eye(64)[0] - unit**2), rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("executor", EXECUTORS)
def test_only_casts_round(executor, half):
    """Next to 4096, neither dtype has room for a 1."""
    x, big = np.ones(3, DTYPES[half]), np.array(4096, DTYPES[half])

    def there_and_back(*dtypes):
        def formula(b, x):
            y = b.op("add", x, big)
            for dtype in dtypes:
                y = b.op("cast", y, dtype=dtype)
            return b.op("sub", y, big.astype(DTYPES[dtypes[-1]]) if dtypes else big)

        return run(formula, x, executor=executor)[0]

    assert (there_and_back(), there_and_back("float32")) == (1, 1)
    assert (there_and_back("float32", half), there_and_back("int32")) == (0, 0)
    bits = run(lambda b, x: b.op("bitcast", b.op("add", x, x), dtype="uint16"), x, executor=executor)
    np.testing.assert_array_equal(bits, (x + x).view(np.uint16))


def test_a_users_kernel_gets_the_declared_dtype(registries):
    graphrt.kernel("relu", target="cpu", dtype="float16")(lambda x: x + 7)
    assert run(lambda b, x: b.op("neg", b.op("relu", b.op("neg", x))), np.ones(1, np.float16)) == -6


def test_floats_of_two_dtypes_are_still_refused():
    with pytest.raises(graphrt.GraphrtError, match="float16"):
        run(lambda b, x: b.op("add", x, np.float32(1)), np.ones(1, np.float16))


@needs_native
@pytest.mark.parametrize("half", HALVES)
def test_native_casts_are_exact_for_every_value_and_tie(half):
    every = np.arange(2**16, dtype=np.uint16).view(DTYPES[half])
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([65520, 3.4e38])])
        want = x.astype(DTYPES[half]).astype(np.float32)
    np.testing.assert_array_equal(run(lambda b, x: b.op("cast", x, dtype="float32"), every), wide)
    np.testing.assert_array_equal(run(lambda b, x: b.op("cast", x, dtype=half), x).astype(np.float32), want)


def block(b, ids, table, q, k, bias):
    x = b.op("gather", table, ids)
    queries, keys = (b.op("transpose", y) for y in (b.op("matmul", x, q), b.op("add", b.op("matmul", x, k), bias)))
    return b.op("matmul", b.op("transpose", b.op("mul", queries, keys)), b.op("transpose", table))


@needs_native
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("form", ["throughout", "cast weights", "in a branch"])
def test_weights_reach_the_kernels_in_16_bits(half, form):
    shapes = {"table": (3001, 385), "q": (385, 385), "k": (385, 385), "bias": (385,)}
    weights, ids = {name: normal(*shape, dtype=half, scale=0.1) for name, shape in shapes.items()}, np.arange(50) * 60

    def formula(b, x, *names):
        if form == "in a branch":
            inner = model_of(block, ids, weights).program
            return b.op("if", b.op("greater", b.op("reduce_sum", x), 0), x, *names, then=inner, otherwise=inner)
        return block(b, x, *(name if form == "throughout" else b.op("cast", name, dtype="float32") for name in names))

    model = model_of(formula, ids, weights)
    table, q, k, bias = (array.astype(float) for array in weights.values())
    want = (table[ids] @ q * (table[ids] @ k + bias)) @ table.T
    rounding = {"float16": 2**-11, "bfloat16": 2**-8}[half] * (form != "cast weights")
    np.testing.assert_allclose(model.run({"x": ids})["y"].astype(float), want, rtol=rounding, atol=1e-6)
    steps = steps_of(model, ids)
    products = [(op.attrs["weights"], dtypes[0]) for op, dtypes in steps if op.kind == "_fused"]
    assert products == [(half, half)] * 2  # The first is two, merged.
    assert [dtypes for op, dtypes in steps if op.kind == "gather"] == [[half]]
