"""Gradients where the steps of an exported model have none: through quantisation, and at singular points."""

import jax
import numpy as np
import optax
import pytest

import graphrt
from tests.convert.onnx.graphs import one_node, parsed

f32 = np.float32
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


X, W = normal(2, 3, 4), rng.integers(-127, 128, (4, 4)).astype(np.int8)
STORED = {"s": f32(0.02), "z": np.uint8(128), "t": f32(0.1), "w": W, "ws": f32(0.01), "wz": np.int8(3)}
STORED |= {"kernel": W[:3, :3, None], "bias": normal(4), "shape": np.array([6, 4])}
REAL = (W.astype(f32) - 3) * f32(0.01)


def load(body, opset=21, **options):
    source = parsed(f"g (float[2,3,4] x) => (float[] y) {{ {body} }}", opset, **STORED)
    source.opset_import.add(domain="com.microsoft", version=1)
    return graphrt.load(source, **options)


def gradient(model, x, cotangent, **options):
    return graphrt.run_program_grad(model.program, {"x": x}, model.params, {"y": cotangent}, ["x"], **options)["x"]


QUANTISE = "q = QuantizeLinear(x, s, z) "
LINEAR = {
    "a round trip": (QUANTISE + "y = DequantizeLinear(q, s, z)", lambda x: x),
    "moved codes": (
        QUANTISE + "r = Reshape(q, shape) u = Transpose(r) c = Concat<axis=0>(u, u) y = DequantizeLinear(c, s, z)",
        lambda x: jax.numpy.tile(x.reshape(6, 4).T, (2, 1)),
    ),
    "float8": ("q = QuantizeLinear<output_dtype=17>(x, s) y = DequantizeLinear(q, s)", lambda x: x),
    "dynamic": (
        "q, a, b = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, b, wz) "
        "f = Cast<to=1>(i) m = Mul(a, ws) y = Mul(f, m)",
        lambda x: x @ REAL,
    ),
    "dynamic, fused": ("y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, bias)", lambda x: x @ REAL),
    "QLinearMatMul": (
        QUANTISE + "p = QLinearMatMul(q, s, z, w, ws, wz, t, z) y = DequantizeLinear(p, t, z)",
        lambda x: x @ REAL,
    ),
    "QLinearConv and QLinearAdd": (
        QUANTISE + "c = QLinearConv(q, s, z, kernel, ws, wz, t, z) "
        "a = com.microsoft.QLinearAdd(c, t, z, q, s, z, t, z) y = DequantizeLinear(a, t, z)",
        lambda x: REAL[:3, :3] @ x + x,
    ),
    "QGemm": (
        QUANTISE + "r = Reshape(q, shape) y = com.microsoft.QGemm<transB=1>(r, s, z, w, ws, wz)",
        lambda x: x.reshape(6, 4) @ REAL.T,
    ),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_quantised_model_has_the_gradient_of_the_float_one(name):
    body, in_floats = LINEAR[name]
    model, x = load(body), np.clip(X, -2, 2)
    y = model.run({"x": x})["y"]
    cotangent = normal(*y.shape)
    (want,) = jax.vjp(in_floats, x)[1](cotangent)
    np.testing.assert_allclose(gradient(model, x, cotangent), want, rtol=1e-4, atol=1e-5)
    applied, pull_back = jax.vjp(lambda x: model.apply({}, {"x": x})["y"], x)
    np.testing.assert_allclose(applied, y, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(pull_back(cotangent)[0], want, rtol=1e-4, atol=1e-5)


def test_a_saturated_code_has_no_gradient():
    x = np.resize(f32([-2.58, -2.56, 0.3, 2.545, 2.56, 9]), X.shape)
    found = gradient(load(LINEAR["a round trip"][0]), x, np.ones_like(x), optimize=False)
    np.testing.assert_allclose(found.ravel()[:6], [0, 1, 1, 1, 0, 0], rtol=1e-6)


def test_the_gradient_op_and_branches_are_mended_too():
    branch = f"b () => (float[] r) {{ {QUANTISE} r = DequantizeLinear(q, s, z) }}"
    model = load(f"m = ReduceMax<keepdims=0>(x) c = Less(m, m) y = If<then_branch={branch}, else_branch={branch}>(c)")
    b = graphrt.Builder()
    operands = [b.input("x"), *(b.constant(value) for value in model.params.values())]
    b.output("y", b.op("run_program_grad", *operands, "x", program=model.program, wrt=["x"]))
    np.testing.assert_allclose(graphrt.run_program(b.build(), {"x": X / 2})["y"], X / 2, rtol=1e-6)


def test_a_quantised_lstm_has_nearly_the_gradient_of_the_float_one():
    w, r = (rng.integers(-127, 128, (1, size, 8)).astype(np.int8) for size in (4, 2))
    scale, zero = f32([0.005]), np.int8([0])
    forms = {
        "com.microsoft.DynamicQuantizeLSTM": [X, w, r, *[None] * 5, scale, zero, scale, zero],
        "LSTM": [X, w.mT * scale, r.mT * scale],
    }
    cotangents, found = {"out0": normal(2, 1, 3, 2)}, []
    for op_type, inputs in forms.items():
        source, feed = one_node(op_type, inputs, hidden_size=2)
        found.append(graphrt.run_program_grad(graphrt.load(source).program, feed, {}, cotangents, ["in0"])["in0"])
    np.testing.assert_allclose(*found, atol=0.02 * np.abs(found[1]).max())


def built(function):
    b = graphrt.Builder()
    b.output("y", function(b, b.input("x")))
    return graphrt.Model(b.build())


def deviation(b, x):
    centred = b.op("sub", x, b.op("reduce_mean", x, [1], keepdims=True))
    return b.op("sqrt", b.op("reduce_mean", b.op("mul", centred, centred), [1], keepdims=False))


def unless_zero(b, x, value, otherwise):
    return b.op("where", b.op("equal", x, f32(0)), f32(value), otherwise)


def masked_softmax(b, x):
    y = b.op("softmax", b.op("add", x, f32([[0], [-np.inf]])))
    return b.op("mul", b.op("where", b.op("isnan", y), f32(0), y), f32([1, 0]))


# name: (the program, x, the gradient of the sum)
SINGULAR = {
    "a deviation of 0": (deviation, [[2, 2], [1, 3]], [[0, 0], [-0.5, 0.5]]),
    "a distance of 0": (
        lambda b, x: b.op("pow", b.op("reduce_sum", b.op("pow", x, f32(2)), [1]), f32(0.5)),
        [[0, 0], [3, 4]],
        [[0, 0], [0.6, 0.8]],
    ),
    "an angle on the axis": (
        lambda b, x: b.op("atan", b.op("div", *b.ops("unstack", x, outputs=2))),
        [[2, -4, 0, 1], [0, 0, 0, 1]],
        [[0, 0, 0, 0.5], [-0.5, 0.25, 0, -0.5]],
    ),
    "sinc": (lambda b, x: unless_zero(b, x, 1, b.op("div", b.op("sin", x), x)), [0, np.pi], [0, -1 / np.pi]),
    "x log x": (lambda b, x: unless_zero(b, x, 0, b.op("mul", x, b.op("log", x))), [0, 1], [0, 1]),
    "an exponential that overflows": (
        lambda b, x: b.op("where", b.op("less", x, f32(0)), b.op("sub", b.op("exp", x), f32(1)), x),
        [200, -1],
        [1, np.exp(-1)],
    ),
    "a masked row": (masked_softmax, [[1, 1], [2, 3]], [[0.25, -0.25], [0, 0]]),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", SINGULAR)
def test_the_gradient_at_a_singular_point(name, optimize):
    function, x, want = SINGULAR[name]
    model = built(function)
    y = model.run({"x": f32(x)})["y"]
    np.testing.assert_allclose(gradient(model, f32(x), np.ones_like(y), optimize=optimize), want, atol=1e-6)
    np.testing.assert_allclose(model.apply({}, {"x": f32(x)})["y"], y, atol=1e-6)


@pytest.mark.parametrize("hidden", [False, -np.inf])
def test_a_wholly_masked_query_of_the_attention_op_adds_nothing(hidden):
    seen = np.tri(3, k=-1, dtype=bool)
    mask = seen if hidden is False else np.where(seen, f32(0), f32(hidden))
    x, cotangent = normal(2, 1, 2, 3, 4)
    whole = built(lambda b, x: b.op("attention", x, x, x, mask))
    rest = built(lambda b, x: b.op("attention", b.op("slice", x, [1], [3], [2]), x, x, mask[1:]))
    found = gradient(whole, x, cotangent)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, gradient(rest, x, cotangent[:, :, 1:]), atol=1e-6)


@pytest.mark.parametrize("recompute", [False, True])
def test_training_reaches_a_weight_behind_a_quantiser(recompute):
    model = load("h = Add(x, bias) y = com.microsoft.DynamicQuantizeMatMul(h, w, ws, wz)")
    options = {"recompute": recompute, "progress": False}
    trained = graphrt.train(model, lambda outputs, _: outputs["y"].sum(), [({"x": X}, X)], optax.sgd(1.0), **options)
    np.testing.assert_allclose(STORED["bias"] - trained.params["bias"], 6 * REAL.sum(1), rtol=1e-4)
