"""A quantised model stays one that onnxruntime runs on its integer kernels."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import graphrt
from tests.convert.onnx.graphs import parsed
from tests.convert.onnx.writer.running import op_types

rng = np.random.default_rng(0)
X = rng.standard_normal((2, 3, 8, 8), np.float32)
TEXT = """g (float[n, 3, 8, 8] x) => (float[n, 32] y) {
    features = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
    active = Relu(features)
    total = Add(active, features)
    rows = Flatten(total)
    hidden = Gemm<transB = 1>(rows, first, first_bias)
    product = MatMul(hidden, second)
    y = Add(product, last_bias)
}"""
SHAPES = {"kernel": (4, 3, 3, 3), "bias": (4,), "first": (64, 256), "first_bias": (64,), "second": (64, 32)}
SHAPES["last_bias"] = (32,)
WEIGHTS = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()}


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([{"x": X}])

    def get_next(self):
        return next(self.left, None)


def optimised(path):
    """The ops that onnxruntime makes of the file, and its result."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimised", 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    (y,) = onnxruntime.InferenceSession(path, options).run(None, {"x": X})
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath, "protobuf").graph.node), y


def static(format_, **options):
    return lambda source, path: quantization.quantize_static(source, path, Batches(), format_, **options)


@pytest.mark.parametrize(
    "quantise",
    [
        lambda source, path: quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8),
        static(quantization.QuantFormat.QDQ, per_channel=True),
        static(quantization.QuantFormat.QOperator, activation_type=quantization.QuantType.QUInt8),
    ],
    ids=["dynamic", "qdq", "operators"],
)
def test_what_onnxruntime_quantised_comes_back_to_the_same_kernels(quantise, tmp_path):
    onnx.save(parsed(TEXT, 17, **WEIGHTS), tmp_path / "float.onnx")
    quantise(tmp_path / "float.onnx", tmp_path / "theirs.onnx")
    graphrt.load(tmp_path / "theirs.onnx").save(tmp_path / "ours.onnx")
    onnx.checker.check_model(tmp_path / "ours.onnx", full_check=True)
    (ours, got), (theirs, want) = optimised(tmp_path / "ours.onnx"), optimised(tmp_path / "theirs.onnx")
    if "QGemm" in op_types(onnx.load(tmp_path / "theirs.onnx")):  # It is written as MatMulInteger and Add.
        assert {"QLinearConv", "QLinearAdd"} <= ours.keys() and not {"Conv", "MatMul", "Gemm"} & ours.keys()
    else:
        assert ours == theirs
    np.testing.assert_allclose(got, want, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("kind", "batches", "kernels"),
    [
        ("int8", [{"x": rng.standard_normal((64, 3, 8, 8), np.float32)}], {"MatMulIntegerToFloat", "QGemm"}),
        ("int4", None, {"MatMulNBits"}),
    ],
)
def test_what_graphrt_quantised_runs_on_them(kind, batches, kernels, tmp_path):
    model = graphrt.edit.quantize(graphrt.load(parsed(TEXT, **WEIGHTS)), kind, batches)
    model.save(path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert [item.domain for item in onnx.load(path).opset_import] == ["", "com.microsoft"][: 1 + (kind == "int4")]
    ops, got = optimised(path)
    assert kernels & ops.keys() and not {"MatMul", "Gemm"} & ops.keys()
    want = model.run({"x": X})["y"]
    np.testing.assert_allclose(got, want, 0, 0.02 * abs(want).max())
