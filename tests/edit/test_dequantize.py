import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import graphrt
from graphrt import GraphrtError
from graphrt.edit import dequantize
from graphrt.edit.schemes import scheme_of
from graphrt.ir.schema import every_signature
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.edit.models import close, convnet, error, kinds, run, tied_language_model
from tools.check.paddle_ops import recorded

IMAGES = {"x": normal(32, 3, 8, 8)}
TOKENS = {"ids": np.arange(40).reshape(4, 10) % 20}
QUANTIZED_OPS = {kind for kind, signature in every_signature().items() if signature.quantized}
MODELS = {"convnet": (convnet(), IMAGES), "tied": (tied_language_model(), TOKENS)}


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
        ("convnet", dynamic, {"weight_type": quantization.QuantType.QUInt8}, "int8"),
        ("convnet", static, {"per_channel": True}, "static int8"),
        ("convnet", static, UNSIGNED | {"extra_options": {"AddQDQPairToWeight": True}}, "static int8"),
        ("convnet", static, OPERATORS, "static int8"),
        ("convnet", static, OPERATORS | {"per_channel": True}, "static int8"),
        ("tied", dynamic, {"per_channel": True}, "int8"),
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


@pytest.mark.parametrize(
    "op", ["GatherElements<axis = 1>(codes, at)", "GatherND(codes, rows)", "ReduceMax(codes)", "Max(codes, codes)"]
)
def test_no_rounding_is_left_where_codes_are_moved_or_picked(op):
    text = """g (float[4, 6] x) => (y) <float scale = {0.25}, uint8 zero = {128}> {
        codes = %s
        moved = %s
        y = %s
    }"""
    stored, x = {"at": np.array([[2], [0], [5], [1]]), "rows": np.array([[3], [1]])}, normal(4, 6)
    small = parsed(text % ("QuantizeLinear(x, scale, zero)", op, "DequantizeLinear(moved, scale, zero)"), **stored)
    (want,) = onnxruntime_outputs(parsed(text % ("Identity(x)", op, "Identity(moved)"), **stored), {"x": x})
    np.testing.assert_array_equal(run(dequantize(graphrt.load(small)), x=x), want)


def test_a_table_with_a_vector_of_scales_is_tied_to_its_head():
    """The form in files of version 0.1."""
    b, codes, scales = graphrt.Builder(), np.int8(normal(20, 8) * 30), np.abs(normal(20))
    ids, table, factors = b.input("ids", [3], "int64"), b.param("t", (20, 8), "int8"), b.param("s", (20,), "float32")
    rows = b.op("cast", b.op("gather", table, ids), dtype="float32")
    x = b.op("mul", rows, b.op("unsqueeze", b.op("gather", factors, ids), [-1]))
    b.output("y", b.op("matmul", x, b.op("dequantize", b.op("transpose", table, perm=(1, 0)), factors, axis=1)))
    back, floats = dequantize(graphrt.Model(b.build(), {"t": codes, "s": scales})), codes * scales[:, None]
    assert back.trainable == list(back.params) == ["t_float"]
    close(run(back, ids=[4, 0, 7]), floats[[4, 0, 7]] @ floats.T)


def test_what_is_refused():
    sums = parsed("g (uint8[1, 2] x) => (y) { y = MatMulInteger(x, w) }", w=np.ones((2, 2), np.int8))
    with pytest.raises(GraphrtError, match="integer_matmul op 'y': its scales cannot be told"):
        dequantize(graphrt.load(sums))
    doubled = (
        "g (float[2] x) => (y) <float s = {0.5}> {a = QuantizeLinear(x, s) b = Add(a, a) y = DequantizeLinear(b, s)}"
    )
    with pytest.raises(GraphrtError, match="dequantize op 'y': the model computes with its codes"):
        dequantize(graphrt.load(parsed(doubled)))
