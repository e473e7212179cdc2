import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import graphrt
from graphrt import GraphrtError
from graphrt.edit import dequantize, quantize
from graphrt.edit.schemes import QUANTIZED_OPS, scheme_of
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.edit.models import close, convnet, labelled, perceptron, run, tied_language_model
from tools.check.paddle_ops import recorded

IMAGES = {"x": normal(32, 3, 8, 8)}
TOKENS = {"ids": np.arange(40).reshape(4, 10) % 20}
MODELS = {"convnet": (convnet(), IMAGES), "tied": (tied_language_model(), TOKENS)}


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def size(model):
    return sum(array.nbytes for array in model.params.values())


def kinds(model):
    return {op.kind for op in model.program.walk()}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "scheme, limit, op",
    [("dynamic int8", 0.02, "integer_matmul"), ("static int8", 0.04, "quantize"), ("int4", 0.15, "dequantize_packed")],
)
def test_there_and_back(name, scheme, limit, op, tmp_path):
    proto, feed = MODELS[name]
    model, (want,) = graphrt.load(proto), onnxruntime_outputs(proto, feed)
    small = quantize(model, scheme[-4:], [feed] if "static" in scheme else None)
    assert op in kinds(small) and str(scheme_of(small.program)) == scheme and size(small) < 0.5 * size(model)
    assert 1e-4 < error(run(small, **feed), want) < limit
    small.save(tmp_path / "small.onnx")
    assert error(onnxruntime_outputs(tmp_path / "small.onnx", feed)[0], want) < limit
    back = dequantize(graphrt.load(tmp_path / "small.onnx"))
    assert scheme_of(back.program) is None and error(run(back, **feed), want) < limit
    if (name, scheme) != ("tied", "int4"):  # There the table and the head are rounded differently.
        assert sorted(back.trainable) == sorted(model.trainable)


def dynamic(source, target, feed, **options):
    quantization.quantize_dynamic(source, target, **options)


def static(source, target, feed, **options):
    class Batches(quantization.CalibrationDataReader):
        batches = iter([feed])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(source, target, Batches(), **options)


def blocks(source, target, feed, **options):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


UNSIGNED = {"activation_type": quantization.QuantType.QUInt8}
OPERATORS = {"quant_format": quantization.QuantFormat.QOperator, **UNSIGNED}


@pytest.mark.parametrize(
    "name, quantizer, options, scheme",
    [
        ("convnet", dynamic, {"weight_type": quantization.QuantType.QUInt8}, "dynamic int8"),
        ("convnet", static, {"per_channel": True}, "static int8"),
        ("convnet", static, UNSIGNED | {"extra_options": {"AddQDQPairToWeight": True}}, "static int8"),
        ("convnet", static, OPERATORS, "static int8"),
        ("convnet", static, OPERATORS | {"per_channel": True}, "static int8"),
        ("tied", dynamic, {"per_channel": True}, "dynamic int8"),
        ("tied", static, OPERATORS, "static int8"),
        ("tied", blocks, {"op_types_to_quantize": ("MatMul", "Gather")}, "int4"),
        ("tied", blocks, {"quant_format": quantization.QuantFormat.QDQ}, "int4"),
    ],
)
def test_dequantizing_what_onnxruntime_quantised(name, quantizer, options, scheme, tmp_path):
    """Its quantiser deletes the relu and the clip, without which the error would be near 1."""
    proto, feed = MODELS[name]
    onnx.save(proto, tmp_path / "float.onnx")
    quantizer(tmp_path / "float.onnx", tmp_path / "small.onnx", feed, **options)
    small = graphrt.load(tmp_path / "small.onnx")
    assert str(scheme_of(small.program)) == scheme
    back, (want,) = dequantize(small), onnxruntime_outputs(proto, feed)
    assert not kinds(back) & QUANTIZED_OPS and back.trainable == list(back.params)
    assert error(run(back, **feed), want) < (0.2 if scheme == "int4" else 0.02)
    assert set(back.params) >= {"w"} if name == "tied" else len(back.params) == 7


@pytest.mark.parametrize("case", ["quantization_legacy", "quantization_pir"])
def test_dequantizing_paddle_leaves_no_rounding(case, tmp_path):
    small = graphrt.load(recorded.unpack(case, tmp_path))
    assert "round" in kinds(small) and scheme_of(small.program).kind == "int8"
    assert scheme_of(dequantize(small).program) is None


@pytest.mark.parametrize("form", ["linear", "by_channel", "by_tensor"])
def test_dequantizing_what_paddles_quantizer_wrote_keeps_the_results(form, tmp_path):
    folder = recorded.unpack(f"quantized_{form}_legacy", tmp_path)
    small, stored = graphrt.load(folder), np.load(folder / "io_0.npz")
    assert str(scheme_of(small.program)) == "static int8"
    back = dequantize(small)
    assert not kinds(back) & {"round", *QUANTIZED_OPS}
    assert error(run(back, x0=stored["in.x0"]), stored["out.0"]) < 0.03


def test_dequantizing_paddle_undoes_a_scale_for_each_channel(tmp_path):
    folder = recorded.unpack("quantization_pir", tmp_path)
    inputs = {name[3:]: value for name, value in np.load(folder / "io_0.npz").items() if name.startswith("in.")}
    for round_trip in list(dequantize(graphrt.load(folder)).run(inputs).values())[2:]:
        np.testing.assert_array_equal(round_trip, inputs["x0"])


def test_a_batch_norm_is_folded_before_calibration():
    text = """g (float[n, 3, 8, 8] x) => (y) {
        c = Conv(x, w)
        shifted = Add(c, planes)
        normed = BatchNormalization(shifted, scale, bias, mean, variance)
        y = Relu(normed)
    }"""
    factors = np.array([1, 10, 100, 1000], np.float32)  # Unfolded, the first channel would be lost in the rounding.
    stored = {"w": normal(4, 3, 1, 1) * factors.reshape(4, 1, 1, 1), "planes": normal(4, 1, 1), "variance": factors**2}
    proto = parsed(text, **stored, scale=normal(4), bias=normal(4), mean=normal(4))
    small = quantize(graphrt.load(proto), "int8", IMAGES["x"])
    assert "batch_norm" not in kinds(small)
    close(run(small, **IMAGES), onnxruntime_outputs(proto, IMAGES)[0], 0.03)


def test_the_metadata_stays_and_the_result_saves(tmp_path):
    model, x = labelled(perceptron()), normal(2, 6)
    quantize(model).save(tmp_path / "m.grt")
    loaded = graphrt.load(tmp_path / "m.grt")
    assert loaded.metadata == dequantize(loaded).metadata == model.metadata
    close(run(loaded, x=x), run(model, x=x), 0.05)


def test_what_is_refused():
    model = graphrt.load(perceptron())
    for arguments, message in [
        ((model, "int3"), "'int8' or 'int4', not to 'int3'"),
        ((model, "int4", [normal(1, 6)]), "takes no calibration"),
        ((model, "int8", []), "has no batches"),
        ((model, "int8", "images/"), "must be a list of batches"),
        ((model, "int8", [normal(1, 6), {"z": normal(1, 6)}]), "Calibration batch 2: .*'z'"),
        ((model, "int8", [normal(1, 6) * np.nan]), "batch 1 makes 'x' infinite or NaN"),
        ((quantize(model), "int4"), r"quantised already \(dynamic int8\)"),
        ((graphrt.load(parsed("g (float[2] x) => (y) { y = Relu(x) }")),), "nothing to quantise"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            quantize(*arguments)
    sums = parsed("g (uint8[1, 2] x) => (y) { y = MatMulInteger(x, w) }", w=np.ones((2, 2), np.int8))
    with pytest.raises(GraphrtError, match="integer_matmul op 'y': its scales cannot be told"):
        dequantize(graphrt.load(sums))
