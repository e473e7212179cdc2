"""precision="bfloat16" and int8 on each unit. Where a build lacks a unit's instructions, it has a stand-in."""

import jax
import ml_dtypes
import numpy as np
import pytest

import graphrt
from graphrt import native
from graphrt.runtime import lru, plan
from tests.native import cases, check
from tests.native.test_ffi import TRANSFORMS, assert_close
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
    x, w, last = normal(1, 66, 16, 16), normal(64, 66, 3, 3, scale=0.04), normal(3, 64, 1, 1, scale=0.1)
    formula = lambda b, x, w, last: b.op("conv", b.op("conv", x, w, pads=[1] * 4), last)  # noqa: E731
    y = run(formula, x, {"w": w, "last": last}, precision="bfloat16")
    np.testing.assert_allclose(y, convolved(convolved(x, rounded(w)), last), atol=5e-5)


@on("dots")
def test_winograds_form_in_pairs_errs_little_more_than_the_plain_one(unit):
    x, w, last = normal(1, 128, 16, 16), normal(128, 128, 3, 3, scale=0.03), normal(3, 128, 1, 1, scale=0.1)
    formula = lambda b, x, w, last: b.op("conv", b.op("conv", x, w, pads=[1] * 4), last)  # noqa: E731
    y = run(formula, x, {"w": w, "last": last}, precision="bfloat16")
    exact, plain = (convolved(convolved(cast(x), cast(w)), last) for cast in (np.float64, rounded))
    assert 1.1 < np.std(y - exact) / np.std(plain - exact) < 2.5


@on("dots")
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)])
def test_a_picture_is_rounded_in_any_layout(unit, order):
    x, w = normal(2, 3, 21, 37), normal(16, 3, 3, 3, scale=0.2)
    x[1, 0, 10, 20] = np.inf  # The fourth colour has no weight, and must not be the next pixel's first.
    laid_out = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))
    y = run(lambda b, x, w: b.op("conv", x, w, pads=[1] * 4), laid_out, {"w": w}, precision="bfloat16")
    np.testing.assert_allclose(y, convolved(rounded(x), rounded(w)), atol=1e-5)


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


@on("dots", "tiles")
def test_a_narrow_product_stays_exact(unit):
    depth = {"dots": 47, "tiles": 63}[unit]
    x, w = normal(3, depth), normal(depth, 200)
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


@on("dots", "tiles")
@pytest.mark.parametrize("between", ["depthwise", "max_pool", "resize", "slice", "concat", "group_norm"])
def test_values_stay_in_bfloat16_from_the_first_layer_to_the_last(unit, between):
    x, taps = normal(1, 64, 9, 11), normal(128, 1, 3, 3, scale=0.3)
    weights = {"first": normal(128, 64, 1, 1, scale=0.1), "last": normal(64, 128, 1, 1, scale=0.1)}

    def block(b, x, first, last):
        y = b.op("conv", x, first)
        if between == "depthwise":
            y = b.op("conv", b.op("conv", y, taps, groups=128), taps, groups=128, strides=[2, 2])
        elif between == "max_pool":
            y = b.op("max_pool", y, kernel=[2, 2])
        elif between == "resize":
            y = b.op("resize", y, np.float32([1, 1, 2, 1.5]))
        elif between == "slice":
            y = b.op("slice", y, [1], [7], [2])
        elif between == "concat":
            y = b.op("concat", *(b.op("slice", y, [start], [start + 64], [1]) for start in (64, 0)), axis=1)
        else:
            y = b.op("gelu", b.op("group_norm", y, groups=4))
        return b.op("conv", y, last)

    model = model_of(block, x, weights, precision="bfloat16")
    *earlier, last = (op.attrs["narrows"] for op, _ in steps_of(model, x) if op.kind == "_fused")
    assert (earlier[-1], last) == (True, False)
    exact = run(block, x, weights, optimize=False)
    assert np.abs(model.run({"x": x})["y"] - exact).max() < 1e-2 * np.abs(exact).max()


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


def two_layers(kernel, activate):
    """The network, its arguments, and a cotangent. All are small multiples of a half, and no sum meets a kink."""
    rng, b, space = np.random.default_rng(1), graphrt.Builder(), [13, 10][: len(kernel)] or []
    x, g = (np.float32(rng.integers(-2, 3, [2, n, *space] if kernel else [75, n])) for n in (64, 70))
    params = {"bias": np.full([66, *[1] * len(kernel)], 0.5, np.float32)}
    for name, shape in {"up": [66, 64, *kernel], "down": [70, 66, *kernel]}.items():
        params[name] = np.float32(rng.choice([-1, 1], shape) * (rng.random(shape) * np.prod(shape[1:]) < 4))
    bias, up, down = (b.param(name, w.shape, "float32") for name, w in params.items())

    def product(x, w):
        return b.op("conv", x, w, pads=[kernel[0] // 2] * 4) if kernel else b.op("matmul", x, w, transpose_b=True)

    b.output("y", product(activate(b, b.op("add", product(b.input("x", x.shape, "float32"), up), bias)), down))
    return (b.build(), {"x": x}, params), {"y": g}


@on("dots", "tiles")
@pytest.mark.parametrize("kernel", [(), (1, 1), (3, 3)])
@pytest.mark.parametrize(
    ("activation", "bounds", "is_narrow", "tolerance"),
    [
        ("relu", [], True, 1e-5),
        ("clip", [-1, 2], True, 1e-5),
        ("clip", [0, 0.7], False, 4e-3),
        ("gelu", [], True, 1e-2),
    ],
)
def test_a_hidden_activation_under_jax(unit, kernel, activation, bounds, is_narrow, tolerance):
    """Rounded, 0.7 would lie inside the bounds, and so seem to have a slope."""
    args, cotangents = two_layers(kernel, lambda b, y: b.op(activation, y, *np.float32(bounds)))
    model = graphrt.Model(args[0], args[2], "cpu", precision="bfloat16")
    assert ("bf16" in str(jax.make_jaxpr(model.apply)(model.params, args[1]))) == is_narrow
    found, exact = (
        graphrt.run_program(*args, **how) | graphrt.run_program_grad(*args, cotangents, **how)
        for how in ({"precision": "bfloat16"}, {"optimize": False})
    )
    assert_close(found, exact, tolerance)


@on("dots")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_of_a_hidden_activation(unit, name):
    (program, inputs, params), _ = two_layers((), lambda b, y: b.op("silu", y))

    def transformed(**how):
        model = graphrt.Model(program, params, "cpu", **how)
        return jax.jit(TRANSFORMS[name](lambda p, x: (model.apply(p, {"x": x})["y"] ** 2).mean()))(params, inputs["x"])

    assert_close(transformed(precision="bfloat16"), transformed(optimize=False), 2e-2)


@on("dots", "tiles")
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


def attention(b, q, k, v):
    return b.op("matmul", b.op("softmax", b.op("matmul", q, k, transpose_b=True)), v)


@on("dots", "tiles")
def test_what_keys_share_costs_no_accuracy(unit):
    x, shared = normal(2, 150, 32, scale=0.5), normal(32, scale=100)
    y = run(lambda b, x: attention(b, x, b.op("add", x, shared), x), x, precision="bfloat16")
    powers = np.exp(x.astype(float) @ x.mT)
    np.testing.assert_allclose(y, powers @ x / powers.sum(-1, keepdims=True), atol=2e-2)


@on("dots", "tiles")
@pytest.mark.parametrize("keys", [40, 41])
def test_attention_rounds_its_own_operands(unit, keys):
    half = normal(2, keys // 2, 33, scale=0.5)
    x = np.stack([half, -half], 2).reshape(2, -1, 33)  # The mean, which is taken off the keys, is 0.
    x = np.pad(x, [(0, 0), (0, keys % 2), (0, 0)])
    y = run(lambda b, x: attention(b, x, x, x), x, precision="bfloat16")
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
