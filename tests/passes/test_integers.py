"""Quantised models in each form that onnxruntime's quantisers write run on the integer kernels, with its results."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx.numpy_helper import from_array
from onnxruntime import quantization

import graphrt
from graphrt import native
from graphrt.runtime.introspect import count_fusions
from graphrt.runtime.profile import profile

RNG = np.random.default_rng(0)
NETWORK = """<ir_version: 10, opset_import: ["": 17]> g (float[n, 3, 20, 20] x) => (float[n, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1], group = 24>(c, w2, b1)
    e = Conv(d, w3)  f = Add(e, c)  h = Relu(f)
    i = Flatten(h)  j = Gemm<transB = 1>(i, w4, b4)  y = MatMul(j, w5)
}"""
SHAPES = {"w1": (24, 3, 3, 3), "b1": (24,), "w2": (24, 1, 3, 3), "w3": (24, 24, 1, 1), "w4": (70, 2400), "b4": (70,)}


def pictures(count):
    return RNG.normal(size=(count, 3, 20, 20)).astype(np.float32)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": pictures(16)}])

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = onnx.parser.parse_model(NETWORK)
    for name, shape in (SHAPES | {"w5": (70, 10)}).items():
        values = RNG.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(from_array(values.astype(np.float32), name))
    onnx.save(model, path := tmp_path_factory.mktemp("integers") / "float.onnx")
    return path


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize(("codes", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_a_quantised_network(source, tmp_path, form, codes, per_channel):
    """Weights of 7 bits keep onnxruntime's own sums from saturating."""
    path, x, settings = tmp_path / "m.onnx", pictures(5), {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType[codes], **settings)
    else:
        settings |= {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[codes]}
        quantization.quantize_static(source, path, Calibration(), **settings)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (want,), (exact,) = (onnxruntime.InferenceSession(file, options).run(None, {"x": x}) for file in (path, source))
    model = graphrt.load(path, "cpu")
    assert np.abs(model.run({"x": x})["y"] - want).mean() < 0.1 * np.abs(exact - want).mean()
    if native.kernels:
        kinds = [row.kind for row in profile(model.program, model.params, model._options, {"x": x}, 1).rows]
        products = [kind for kind in kinds if kind.startswith("integer_")]
        assert len(products) == 4 and not any("NumPy" in kind for kind in products)
        assert form == "dynamic" or any(kind.startswith("dequantize+conv") for kind in kinds)  # The depthwise layer.


def layer(x_scale=0.5, w_scale=(1, 2, 4), w_axis=1, dtype="int8", **attrs):
    b = graphrt.Builder()
    x = b.op("dequantize", b.input("x", [3, 3], "uint8"), np.float32(x_scale), np.full(np.shape(x_scale), 3, "uint8"))
    w = b.op("dequantize", np.arange(-4, 5).reshape(3, 3).astype(dtype), np.float32(w_scale), axis=w_axis)
    b.output("y", b.op("matmul", x, w, **attrs))
    return b.build()


@pytest.mark.parametrize(
    ("program", "fused"),
    [
        (layer(), 1),
        (layer(w_axis=0, transpose_b=True), 1),
        (layer(w_axis=0), 0),
        (layer(transpose_b=True), 0),
        (layer(transpose_a=True), 0),
        (layer(x_scale=(1, 2, 4)), 0),
        (layer(dtype="int16"), 0),
    ],
)
def test_scales_that_do_not_factor_out_stay_in_floats(program, fused):
    tally = count_fusions(program, {})
    assert tally["int8 product"] == fused
    feed = {"x": RNG.integers(0, 256, (3, 3), np.uint8)}
    got, want = (graphrt.run_program(program, feed, executor="direct", optimize=on)["y"] for on in (True, False))
    np.testing.assert_array_equal(got, want)


def test_a_branch_is_fused_with_the_constants_that_it_is_passed():
    inner, b = graphrt.Builder(), graphrt.Builder()
    x, w, scale = map(inner.input, ("x", "w", "scale"))
    inner.output("y", inner.op("matmul", inner.op("dequantize", x, scale), inner.op("dequantize", w, scale)))
    args = b.input("x", [2, 3], "uint8"), b.param("w", [3, 4], "int8", trainable=False), np.float32(0.5)
    b.output("y", b.op("if", b.input("go", [], "bool"), *args, then=inner.build(), otherwise=inner.build()))
    tally = count_fusions(b.build(), {})
    assert tally["int8 product"] == 2
    x, w = RNG.integers(0, 256, (2, 3), np.uint8), RNG.integers(-128, 128, (3, 4), np.int8)
    y = graphrt.run_program(b.build(), {"x": x, "go": True}, {"w": w}, executor="direct")["y"]
    np.testing.assert_array_equal(y, x.astype(int) @ w / 4)
