"""precision="bfloat16" and int8 on each unit. Where a build lacks a unit's instructions, it has a stand-in."""

import ml_dtypes
import numpy as np
import pytest

import graphrt
from graphrt import native
from graphrt.runtime import lru, plan
from tests.native import cases, check
from tests.passes.test_halves import model_of, normal, run, steps_of

pytestmark = pytest.mark.skipif(not native.kernels, reason="the extension is not built")


@pytest.fixture
def unit(request, monkeypatch):
    """Plans hold weights that were packed for a unit, so the test has its own."""
    with check.using(request.param) as is_used:
        if not is_used:
            pytest.skip("this build has the instructions, and this processor has not")
        monkeypatch.setattr(plan, "_plans", lru.LRU(plan.PLANS))
        yield request.param


def on(*units):
    return pytest.mark.parametrize("unit", units, indirect=True)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(float)


def convolved(x, w):
    """With a padding that keeps the size."""
    padded = np.pad(x, [(0, 0)] * 2 + [(w.shape[2] // 2,) * 2] * 2)
    return np.einsum("ncyxij,ocij->noyx", np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3)), w)


@on("dots", "tiles")
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 64, 64), (1, 513, 700), (5, 65, 71), (100, 1537, 90), (13, 1025, 1100)]
)
def test_a_product_rounds_both_operands(unit, rows, depth, columns):
    x, w, bias = normal(rows, depth), normal(depth, columns, scale=depth**-0.5), normal(columns)
    for flipped in (False, True):
        formula = lambda b, x, w, bias: b.op("add", b.op("matmul", x, w, transpose_b=flipped), bias)  # noqa: E731, B023
        y = run(formula, x, {"w": w.T.copy() if flipped else w, "bias": bias}, precision="bfloat16")
        np.testing.assert_allclose(y, rounded(x) @ rounded(w) + bias, atol=1e-5)


@on("dots", "tiles")
def test_a_convolution_rounds_its_operands_and_not_its_residual(unit):
    """Its runs of 65 channels end in the middle of a pair."""
    x, w = normal(2, 65, 9, 8), normal(65, 65, 3, 3, scale=0.04)
    y = run(lambda b, x, w: b.op("add", b.op("conv", x, w, pads=[1] * 4), x), x, {"w": w}, precision="bfloat16")
    np.testing.assert_allclose(y, convolved(rounded(x), rounded(w)) + x, atol=1e-5)


@on("dots")
def test_winograds_form_is_kept_where_it_saves_more_than_pairs(unit):
    x, w, last = normal(1, 65, 16, 16), normal(64, 65, 3, 3, scale=0.04), normal(3, 64, 1, 1, scale=0.1)
    formula = lambda b, x, w, last: b.op("conv", b.op("conv", x, w, pads=[1] * 4), last)  # noqa: E731
    y = run(formula, x, {"w": w, "last": last}, precision="bfloat16")
    np.testing.assert_allclose(y, convolved(convolved(x, rounded(w)), last), atol=5e-5)


@on("vectors")
def test_without_a_unit_only_a_large_matrix_that_meets_few_rows_is_rounded(unit):
    large, small = normal(300, 300, scale=0.05), normal(300, 70, scale=0.05)
    for rows, w, want in ((2, large, rounded(large)), (50, large, large), (2, small, small)):
        y = run(lambda b, x, w: b.op("matmul", x, w), x := normal(rows, 300), {"w": w}, precision="bfloat16")
        np.testing.assert_allclose(y, x.astype(float) @ want, atol=1e-5)
    x, w = normal(1, 300, 4, 4), {"w": large.reshape(300, 300, 1, 1)}
    results = (run(lambda b, x, w: b.op("conv", x, w), x, w, precision=name) for name in ("float32", "bfloat16"))
    np.testing.assert_array_equal(*results)


@on("vectors")
@pytest.mark.parametrize("is_decoder", [False, True])
def test_without_a_unit_a_decoder_counts_as_having_few_rows(unit, is_decoder):
    b, w, inputs = graphrt.Builder(), normal(300, 300, scale=0.05), {"x": normal(20, 300), "past": normal(3, 300)}
    x, past = (b.input(name, [None, 300], "float32") for name in inputs)
    keys = b.op("concat", past, b.op("matmul", x, b.param("w", w.shape, "float32")), axis=0)
    b.output("y", keys if is_decoder else b.op("abs", keys))
    y = graphrt.run_program(b.build(), inputs, {"w": w}, executor="direct", precision="bfloat16")["y"]
    np.testing.assert_allclose(
        abs(y[3:]), abs(inputs["x"].astype(float) @ (rounded(w) if is_decoder else w)), atol=1e-5
    )


@on("tiles")
def test_a_narrow_product_stays_exact(unit):
    x, w = normal(3, 63), normal(63, 200)
    y = run(lambda b, x, w: b.op("matmul", x, w), x, {"w": w}, precision="bfloat16")
    np.testing.assert_allclose(y, x.astype(float) @ w, atol=1e-5)


@on("dots", "tiles")
@pytest.mark.parametrize(("kernel", "wide"), [((), 200), ((1, 1), 66), ((5, 5), 66), ((1, 1), 67)])
def test_an_activation_between_two_products_is_stored_as_they_would_round_it(unit, kernel, wide):
    x = normal(2, 64, *[7, 6][: len(kernel)]) if kernel else normal(2, 37, 64)
    weights = {"up": normal(wide, 64, *kernel, scale=0.1), "down": normal(64, wide, *kernel, scale=0.1)}

    def product(b, x, w):
        return b.op("conv", x, w, pads=[kernel[0] // 2] * 4) if kernel else b.op("matmul", x, w, transpose_b=True)

    def block(b, x, up, down, shown=False):
        hidden = b.op("gelu", product(b, x, up))
        if shown:
            b.output("hidden", hidden)
        return b.op("add", product(b, hidden, down), x)

    narrow = model_of(block, x, weights, precision="bfloat16")
    assert [op.attrs["narrows"] for op, _ in steps_of(narrow, x)] == [wide % 2 == 0, False]
    want = model_of(lambda *args: block(*args, shown=True), x, weights, precision="bfloat16").run({"x": x})
    assert want["hidden"].dtype == np.float32
    np.testing.assert_allclose(narrow.run({"x": x})["y"], want["y"], atol=1e-5)


@on("dots", "tiles")
@pytest.mark.parametrize("shown", [False, True])
def test_a_residual_is_stored_as_bfloat16_unless_something_else_reads_it(unit, shown):
    x, weights = normal(2, 64, 7, 9), {name: normal(70, 64, 1, 1, scale=0.1) for name in ("first", "last")}

    def block(b, x, first, last):
        residual = b.op("conv", x, first)
        if shown:
            b.output("residual", residual)
        return b.op("relu", b.op("add", b.op("conv", x, last), residual))

    model = model_of(block, x, weights, precision="bfloat16")
    assert [op.attrs["narrows"] for op, _ in steps_of(model, x)] == [not shown, False]
    residual, main = (convolved(rounded(x), rounded(w)) for w in weights.values())
    errors = np.abs(model.run({"x": x})["y"] - np.maximum(main + (residual if shown else rounded(residual)), 0))
    assert np.quantile(errors, 0.99) < 2e-6  # A few roundings fall the other way than in float64.
    assert errors.max() < (1e-5 if shown else 2**-6 + 1e-5)


@on("vectors", "dots", "tiles")
@pytest.mark.parametrize("kernel", [(), (1, 1), (3, 3)])
def test_a_layer_under_jax_rounds_in_all_three_products(unit, kernel):
    b, x, w, g = graphrt.Builder(), normal(301, 67, *kernel), normal(65, 67, *kernel), normal(301, 65)
    operands = b.input("x"), b.param("w", w.shape, "float32")
    y = b.op("flatten", b.op("conv", *operands), start=1) if kernel else b.op("matmul", *operands, transpose_b=True)
    b.output("y", y)
    args, how = (b.build(), {"x": x}, {"w": w}), {"precision": "bfloat16"}
    found = graphrt.run_program(*args, **how) | graphrt.run_program_grad(*args, {"y": g}, **how)
    x, w, g = ((a.astype(float) if unit == "vectors" else rounded(a)).reshape(len(a), -1) for a in (x, w, g))
    for name, want in {"y": x @ w.T, "x": g @ w, "w": g.T @ x}.items():
        np.testing.assert_allclose(np.reshape(found[name], want.shape), want, atol=2e-6 * np.abs(want).max())


@on("tiles")
def test_attention_and_a_strided_layer_are_close_in_both_directions(unit):
    """The stride leaves the layer's transpose with phases that have no tap."""
    b, inputs = graphrt.Builder(), {"x": normal(2, 64, 18, 22)}
    params = {name: normal(70, 64, 1, 1, scale=0.1) for name in "qkv"}
    x = b.input("x", inputs["x"].shape, "float32")
    layers = (b.op("conv", x, b.param(name, w.shape, "float32"), strides=[2, 2]) for name, w in params.items())
    q, k, v = (b.op("reshape", y, [2, 2, 35, 99]) for y in layers)
    weights = b.op("softmax", b.op("affine", b.op("matmul", q, k, transpose_b=True), scale=0.1))
    b.output("y", b.op("matmul", weights, v))
    args, cotangents = (b.build(), inputs, params), {"y": normal(2, 2, 35, 99)}

    def results(**how):
        direct = {"direct": graphrt.run_program(*args, executor="direct", **how)["y"]}
        return direct | graphrt.run_program(*args, **how) | graphrt.run_program_grad(*args, cotangents, **how)

    exact = results()
    for name, found in results(precision="bfloat16").items():
        assert 1e-4 < np.abs(found - exact[name]).max() / np.abs(exact[name]).max() < 2e-2, name


@on("tiles")
def test_attention_rounds_its_own_operands(unit):
    x = normal(2, 40, 33, scale=0.5)
    y = run(
        lambda b, x: b.op("matmul", b.op("softmax", b.op("matmul", x, x, transpose_b=True)), x), x, precision="bfloat16"
    )
    scores = rounded(x) @ rounded(x).mT
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    errors = np.abs(y - rounded(powers) @ rounded(x) / powers.sum(-1, keepdims=True)).max(-1)
    assert np.quantile(errors, 0.8) < 2e-6  # In a few rows, a weight's rounding falls the other way than in float64.
    assert errors.max() < 2**-8


@on("tiles")
@pytest.mark.parametrize("family", [cases.integer_matmul, cases.integer_conv])
def test_integer_products_on_tiles(unit, family):
    for seed in range(15):
        case = cases.Case(seed, families=[family])
        found, on_bodies = check.on_native_kernels(case, 1 + seed % 3)
        assert not on_bodies
        check.assert_close(found, check.on_numpy(case))
