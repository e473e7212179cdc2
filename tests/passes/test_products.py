"""The direct executor's products: int8 weights, depthwise layers with their neighbours, einsums, loops."""

from dataclasses import replace

import numpy as np
import pytest

import graphrt
from graphrt.ir import Input
from graphrt.runtime.profile import profile
from tests.passes.fusing import fuse, kinds
from tests.passes.test_halves import RNG, model_of, needs_native, normal, steps_of


def codes(*shape):
    return RNG.integers(-128, 128, shape).astype(np.int8)


def widened(b, codes, scales, how):
    """The three ways in which quantisers write weights."""
    if how == "dequantize":
        return b.op("dequantize", codes, b.op("reshape", scales, [-1]), np.zeros(300, np.int8), axis=0)
    return b.op(how, b.op("cast", codes, dtype="float32"), scales)


@needs_native
@pytest.mark.parametrize("how", ["mul", "div", "dequantize"])
@pytest.mark.parametrize("kernel", [(), (1, 1), (3, 3)])
def test_int8_weights_reach_the_kernel_as_codes(how, kernel):
    x, w, bias = normal(2, 250, *kernel), codes(300, 250, *kernel), normal(300)
    scales = RNG.uniform(0.5, 2, (300, 1, 1, 1)[: w.ndim]).astype(np.float32)

    def layer(b, x, w, scales, bias):
        w = widened(b, w, scales, how)
        return b.op("conv", x, w, bias) if kernel else b.op("add", b.op("matmul", x, b.op("transpose", w)), bias)

    model = model_of(layer, x, {"w": w, "scales": scales, "bias": bias})
    want = x.reshape(2, -1) @ (w / scales if how == "div" else w * scales).reshape(300, -1).astype(float).T + bias
    np.testing.assert_allclose(model.run({"x": x})["y"].reshape(2, -1), want, atol=1e-6 * np.abs(want).max())
    assert [(op.attrs["weights"], dtypes[0]) for op, dtypes in steps_of(model, x)] == [("int8", "int8")]


@needs_native
def test_sibling_products_of_int8_weights_are_merged():
    x, weights = normal(7, 40), {"q": codes(40, 9), "k": codes(40, 9), "s": normal(1, 9), "t": normal(1, 9)}

    def layers(b, x, q, k, s, t):
        return b.op("stack", *(b.op("matmul", x, widened(b, w, scales, "mul")) for w, scales in ((q, s), (k, t))))

    model, (q, k, s, t) = model_of(layers, x, weights), (w.astype(float) for w in weights.values())
    np.testing.assert_allclose(model.run({"x": x})["y"], [x @ (q * s), x @ (k * t)], atol=2e-3)
    assert [op.attrs["weights"] for op, _ in steps_of(model, x) if op.kind == "_fused"] == ["int8"]


@pytest.mark.parametrize("spoiled", ["a scale for each input", "a zero point"])
def test_other_int8_weights_become_floats(spoiled):
    x, w, scales = normal(3, 8), codes(8, 8), normal(8)
    zeros = np.full(8, 3 * (spoiled == "a zero point"), np.int8)
    formula = lambda b, x, w: b.op("matmul", x, b.op("dequantize", w, scales, zeros, axis=int(zeros.any())))  # noqa: E731
    want = x @ ((w.astype(float) - zeros) * (scales if zeros.any() else scales[:, None]))
    np.testing.assert_allclose(model_of(formula, x, {"w": w}).run({"x": x})["y"], want, atol=1e-3)


def test_a_depthwise_layer_and_its_neighbours_are_one_step_whose_arithmetic_is_counted():
    x, weights = (
        normal(1, 4, 8, 8),
        {"up": normal(12, 4, 1, 1), "mix": normal(12, 1, 3, 3), "down": normal(4, 12, 1, 1)},
    )

    def block(b, x, up, mix, down):
        y = b.op("conv", b.op("relu", b.op("conv", x, up)), mix, groups=12, strides=[2, 2], pads=[1] * 4)
        return b.op("conv", y, down)

    model = model_of(block, x, weights)
    (row,) = profile(model.program, model.params, model._options, {"x": x}, 1).rows
    assert row.flops == 2 * (64 * 48 + 16 * 108 + 16 * 48)


SIZES = dict(zip("abcdef", [2, 3, 4, 5, 6, 7], strict=True))
PRODUCTS = ["abcd,abed->abce", "abcd,bed->abce", "abc,cde->abde", "abcd,cde->abe", "abc,acde->abde", "abcd,ecd->eab"]
PRODUCTS += ["ab,b->a", "b,ab->a", "a,a->", "ab,ab->a", "cb,ba", "...cd,...de->...ce", "...d,ed"]


def einsum_of(equation, fixed, sizes=SIZES):
    b, terms = graphrt.Builder(), equation.partition("->")[0].split(",")
    arrays = [normal(*(sizes[n] for n in term.replace("...", "ab"[at:]))) for at, term in enumerate(terms)]
    names = [(b.param if at == fixed else b.input)(f"x{at}", x.shape, "float32") for at, x in enumerate(arrays)]
    b.output("y", b.op("einsum", *names, equation=equation))
    inputs = dict(zip(names, arrays, strict=True))
    params = {name: inputs.pop(name) for name in [f"x{fixed}"] if name in inputs}
    model = graphrt.Model(b.build(), params, "cpu")
    np.testing.assert_allclose(model.run(inputs)["y"], np.einsum(equation, *arrays), atol=2e-5, strict=True)
    return kinds(fuse(model.program, direct=True))


@pytest.mark.parametrize("equation", PRODUCTS)
def test_an_einsum_of_two_operands_is_a_product(equation):
    for fixed in (None, 0, 1):
        found = einsum_of(equation, fixed)
        assert (found["einsum"], found["matmul"]) == (0, 1)


@pytest.mark.parametrize("equation", ["ab,cd->abcd", "aab,bc->ac", "ab,bc->c", "ab,bc,cd->ad", "ab->a"])
def test_other_einsums_stay(equation):
    assert einsum_of(equation, None) == {"einsum": 1}


def test_an_einsum_that_broadcasts_its_sum_stays():
    b = graphrt.Builder()
    b.output("y", b.op("einsum", b.input("x", [2, 1], "float32"), b.input("w", [3, 4], "float32"), equation="ab,bc"))
    assert kinds(fuse(b.build(), direct=True)) == {"einsum": 1}


@needs_native
@pytest.mark.parametrize("steps", [0, 5])
def test_a_loop_that_carries_its_weights_multiplies_only_its_state_in_each_step(steps):
    """As TensorFlow writes a recurrent layer. The carried weights are a result too."""
    x, weights, inner = normal(5, 2, 6), {"w": normal(6, 4), "r": normal(4, 4)}, graphrt.Builder()
    _, going, w, time, r, h, rows = map(inner.input, ["step", "going", "w", "time", "r", "h", "rows"])
    mixed = inner.op("add", inner.op("matmul", inner.op("gather", rows, time), w), inner.op("matmul", h, r))
    results = going, inner.op("identity", w), inner.op("add", time, np.int32(1)), r, inner.op("tanh", mixed)
    for at, value in enumerate(results):
        inner.output(str(at), value)

    def layer(b, x, w, r):
        state = w, np.int32(0), r, np.zeros((2, 4), np.float32)
        w, _, _, h = b.ops("loop", np.int64(steps), None, *state, x, outputs=4, body=inner.build(), carried=4)
        return b.op("concat", h, w)

    model, want = model_of(layer, x, weights), np.zeros((2, 4))
    for row in x[:steps]:
        want = np.tanh(row @ weights["w"].astype(float) + want @ weights["r"])
    np.testing.assert_allclose(model.run({"x": x})["y"], np.concatenate([want, weights["w"]]), atol=1e-5)
    products = [(op.kind, dtypes) for op, dtypes in steps_of(model, x) if op.kind in ("matmul", "_fused")]
    assert products == [("matmul", ["float32"]), ("_fused", ["float32"])][: 1 + bool(steps)]


@needs_native
def test_int8_weights_stay_codes_in_a_branch():
    x, w, scales = normal(3, 250), codes(250, 300), normal(1, 300)
    branch = model_of(lambda b, x, w: b.op("matmul", x, w), x, {"w": normal(250, 300)}).program
    branch = replace(branch, inputs=(*branch.inputs, Input("w", branch.params[0].type)), params=())

    def layer(b, x, w, scales):
        condition = b.op("greater", b.op("reduce_sum", x), np.float32(0))
        return b.op("if", condition, x, widened(b, w, scales, "mul"), then=branch, otherwise=branch)

    model, want = model_of(layer, x, {"w": w, "scales": scales}), x @ (w * scales).astype(float)
    np.testing.assert_allclose(model.run({"x": x})["y"], want, atol=1e-6 * np.abs(want).max())
    assert [op.attrs["weights"] for op, _ in steps_of(model, x) if op.kind == "_fused"] == ["int8"]
