"""Ops against onnxruntime, in the old opsets, dtypes and corners that the standard's own cases leave out."""

from typing import get_args

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import graphrt
from graphrt.convert.onnx.survey import NEWEST_OPSET
from graphrt.kernels.quantized import gguf
from tests.convert.onnx.graphs import assert_runs_as_onnxruntime, assert_same, normal, one_node, parsed
from tools import onnx_ops

rng = np.random.default_rng(0)
f16, f32, f64, i8, i32, i64, u8, u32 = (
    lambda x, dtype=dtype: np.array(x, dtype) for dtype in ("f2", "f4", "f8", "i1", "i4", "i8", "u1", "u4")
)
BIG = 2**53 + 1
x, matrix, empty = normal(2, 3, 4), normal(3, 4), normal(2, 0, 4)
odd = f32([0, -0.0, 0.5, -0.5, 1.5, -2.5, 30, -30, 100, -100, np.inf, -np.inf, np.nan])
whole = i64([[7, -7, 0], [BIG, -BIG, 3]])


def codes(*shape, dtype=np.uint8):
    return rng.integers(0, 256, shape).astype(dtype)


def case(op_type, *inputs, **options):
    return pytest.param(op_type, inputs, options, id=f"{op_type}-{options.get('opset', 21)}")


def tf_idf(mode, shortest, **attrs):
    pool = {"pool_int64s": [0, 2, 0, 1, 2, 2, 1, 0, 2], "ngram_counts": [0, 2, 6], "ngram_indexes": [3, 0, 4, 1, 2]}
    lengths = {"min_gram_length": shortest, "max_gram_length": 3, "max_skip_count": 2}
    return case("TfIdfVectorizer", rng.integers(0, 3, (2, 12)), mode=mode, **pool, **lengths, **attrs)


OLD_OPSETS = [
    case("Clip", x, opset=7, min=-0.5),
    case("Clip", x, opset=10, min=-0.5, max=0.25),
    case("Slice", x, opset=9, starts=[1, -3], ends=[1000, -1]),
    case("Slice", x, opset=7, starts=[-1000], ends=[2**63 - 1], axes=[2]),
    case("Pad", x, opset=7, pads=[0, 1, -1, 0, 2, 1], value=1.5),
    case("Pad", x, opset=10, pads=[0, 1, 3, 0, 2, 1], mode="reflect"),
    case("Split", x, opset=7, outputs=2, axis=2),
    case("Split", x, opset=11, outputs=3, axis=-2, split=[2, 0, 1]),
    case("Split", x, opset=13, outputs=2),
    case("Squeeze", normal(1, 3, 1), opset=7),
    case("Squeeze", normal(1, 3, 1), opset=11, axes=[-1]),
    case("Unsqueeze", x, opset=11, axes=[4, -5]),
    case("TopK", x, opset=9, outputs=2, k=2, axis=1),
    case("TopK", x, i64([2]), opset=10, outputs=2),
    case("Scatter", matrix, i64([[2, 0, 1, 1]]), normal(1, 4), opset=9),
    case("Dropout", x, opset=7, ratio=0.9),
    case("Dropout", x, f32(0.5), False, opset=12, outputs=2),
    case("Gemm", matrix, normal(3, 5), normal(4, 1), opset=7, transA=1, alpha=0.5, beta=-2.0),
    case("Flatten", x, opset=7, axis=0),
    case("Flatten", x, opset=9, axis=3),
    case("Max", x, x[::-1], -x, opset=7),
    case("Mean", x, matrix, f32(1), opset=8),
    case("Sum", x, opset=7),
    case("PRelu", x, normal(3, 1), opset=7),
    case("Pow", np.abs(x), matrix, opset=7),
    case("ArgMax", f32([[1, 3, 3], [2, 2, 0]]), opset=7, axis=1, keepdims=0),
    case("Cast", odd[:10], opset=7, to=onnx.TensorProto.INT32),
    case("OneHot", f32([0, 2.5, 7]), f32(3), f32([-1, 4]), opset=11, axis=0),
    case("DepthToSpace", normal(1, 8, 2, 3), opset=7, blocksize=2),
    case("DFT", normal(2, 6, 5, 1), i64(4), opset=17),
    *(case(f"Reduce{name}", x, opset=7, axes=[0, 2], keepdims=0) for name in ("Sum", "Mean", "Max", "L2", "LogSumExp")),
    *(case(f"Reduce{name}", np.abs(x), opset=13) for name in ("Min", "Prod", "L1", "LogSum", "SumSquare")),
]
SPECIAL_VALUES = [
    *(case(name, odd) for name in ("Round", "Floor", "Neg", "Abs", "Relu", "Tanh", "Erf", "Sigmoid", "Softplus")),
    *(case(name, odd) for name in ("Elu", "Selu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu", "Reciprocal")),
    *(case(name, odd[:10]) for name in ("Mish", "Softsign", "HardSwish", "Gelu", "Celu", "Shrink", "Sign", "Asinh")),
    *(case(name, odd[:, None], odd) for name in ("Div", "Max", "Min", "Less", "GreaterOrEqual", "Equal", "Pow")),
    case("Mod", odd[:, None], odd, fmod=1),
    case("Cast", odd, to=onnx.TensorProto.BOOL),
    case("Cast", f32([70000, 1e-7, 2049]), to=onnx.TensorProto.FLOAT16),
    case("Clip", odd[:10], f32(2), f32(1)),
    case("IsInf", odd, detect_positive=0),
    case("IsInf", odd, detect_positive=0, detect_negative=0),
    case("Where", odd > 0, odd, f32(np.nan)),
    case("ReduceLogSumExp", f32([[1000, 1000], [-np.inf, 0], [-1000, -1000]]), i64([1])),
    case("TopK", f32([1, 3, 3, -np.inf, 3, 1]), i64([5]), outputs=2, largest=0),
    case("NonZero", odd),
]
DTYPES = [
    *(case(name, whole) for name in ("Abs", "Neg", "Sign", "ReduceMax", "ReduceMin", "ArgMin", "BitwiseNot")),
    *(case(name, whole, i64([2, -3, 5])) for name in ("Div", "Mod", "Max", "Mul", "Greater")),
    case("Add", u8([200, 1]), u8([100, 2])),
    case("Div", u32([2**32 - 1, 7]), u32([2, 8])),
    case("Pow", i32([2, -3, 0, 10]), i32([10, 3, 0, 9])),
    case("Pow", i64([2, 9]), f32([0.5, 2])),
    case("Pow", x, i64(3)),
    case("Relu", i8([-128, 127])),
    case("Shrink", i32([-3, -1, 0, 1, 3]), bias=1.0, lambd=1.5),
    case("ReduceMean", i32([[-7, 2], [3, 4]]), i64([1])),
    case("ReduceL2", i32([3, 5])),
    case("ReduceMax", [[True, False], [False, False]], i64([-1])),
    case("MatMul", i64([[2**40, 1]]), i64([[3], [1]])),
    case("MatMul", f16(matrix), f16(normal(4))),
    case("Gemm", f64(matrix), f64(matrix), f64([1 / 3]), transB=1, alpha=0.1),
    case("CumSum", whole, i32(-1), exclusive=1, reverse=1),
    case("TopK", whole, i64([2]), outputs=2, largest=0),
    case("Gather", whole > 0, i32([-1, 0]), axis=1),
    case("Cast", whole, to=onnx.TensorProto.UINT8),
    case("Pad", whole, i64([0, 1, 0, 0]), i64(BIG)),
    case("Range", i64(BIG), i64(BIG - 7), i64(-3)),
    case("Range", f32(0), f32(1), f32(0.1)),
    case("Range", i32(5), i32(1), i32(1)),
    case("ConstantOfShape", i64([2]), value=numpy_helper.from_array(i64([BIG]))),
    case("EyeLike", whole, k=-1, dtype=onnx.TensorProto.DOUBLE),
    case("Trilu", np.ones((2, 3, 4), bool), i64(-1), upper=0),
    case("BitShift", u8([255, 1]), u8([1, 7]), direction="LEFT"),
    case("ScatterElements", whole, i64([[0, 0, -1]]), i64([[1, 2, 3]]), axis=1, reduction="mul"),
]
EMPTY_AND_SCALAR = [
    *(case(f"Reduce{name}", empty, i64([1])) for name in ("Sum", "Prod", "Max", "Min", "L2", "LogSumExp")),
    case("ReduceSum", f32(2)),
    case("ReduceSum", x, i64([])),
    case("ReduceL1", x, i64([]), noop_with_empty_axes=1),
    case("Concat", empty, x, axis=1),
    case("Concat", empty, normal(3, 0, 4), axis=0),
    case("MatMul", normal(3, 0), normal(0, 2)),
    case("Gather", x, i64([]), axis=1),
    case("Gather", empty, i64([]), axis=1),
    case("Gather", empty, i64(1)),
    case("GatherElements", empty, np.zeros((2, 0, 4), np.int64), axis=1),
    case("GatherND", x, np.zeros((0, 2), np.int64)),
    case("GatherND", normal(0, 4), np.zeros((0, 1), np.int64)),
    case("ScatterND", x, np.zeros((0, 2), np.int64), normal(0, 4)),
    case("ScatterND", normal(0, 4), np.zeros((0, 1), np.int64), normal(0, 4)),
    case("ScatterElements", empty, np.zeros((2, 0, 4), np.int64), empty, axis=1),
    case("Reshape", empty, i64([-1, 8])),
    case("Reshape", f32([[3]]), i64([])),
    case("Flatten", empty, axis=2),
    case("Expand", normal(1, 3), i64([0, 1])),
    case("Expand", x, i64([])),
    case("Tile", x, i64([1, 0, 2])),
    case("Slice", empty, i64([-1]), i64([-9]), i64([1]), i64([-1])),
    case("Split", empty, i64([0, 0]), axis=1, outputs=2),
    case("Pad", empty, i64([0, 1, 0, 0, 1, 0])),
    case("TopK", empty, i64([0]), axis=1, outputs=2),
    case("ArgMax", empty, axis=2),
    case("CumSum", empty, i64(1), exclusive=1),
    case("NonZero", empty),
    case("NonZero", f32(1)),
    case("Unique", f32([]), outputs=4),
    case("Compress", x, [False, False], axis=1),
    case("OneHot", i64([]), i64([3]), f32([0, 1])),
    case("ConstantOfShape", i64([])),
    case("Unsqueeze", f32(1), i64(0)),
    case("Shape", x, start=2, end=1),
    case("Clip", f32(3), f32([0]), f32([1])),
    case("Where", True, f32(1), empty),
]
ATTRIBUTES = [
    case("Slice", x, i32([-1, 5]), i32([-100, 0]), i32([-1, 1]), i32([-2, -1])),
    case("Slice", x, i64([-1]), i64([2**63 - 1]), i64([1]), i64([-1])),
    case("Pad", x, i64([2, -1]), None, i64([-1]), mode="edge"),
    case("Pad", x, i64([5, 9]), None, i64([1]), mode="wrap"),
    case("Split", normal(7), outputs=3, num_outputs=3),
    case("GatherElements", x, i32([[[-1], [0]]]), axis=2),
    case("GatherND", x, i64([[[-1], [0]], [[1], [1]]]), batch_dims=1),
    case("ScatterND", matrix, i64([[-1], [0], [2]]), matrix[::-1], reduction="max"),
    case("Unique", i64([[3, 1, 3], [0, 2, 0]]), outputs=4, axis=-1, sorted=0),
    case("Compress", x, [False, True, True]),
    case("Einsum", x, normal(1, 4, 2), equation="...ij, ...jk"),
    case("Einsum", normal(3, 3, 2), equation="iiB->B"),
    case("Einsum", x, normal(2, 1, 4), equation="abc,abc->ca"),
    case("Det", normal(2, 4, 4)),
    case("CenterCropPad", x, i64([6, 1]), axes=[-2, 2]),
    case("ReverseSequence", x, i64([3, 0]), batch_axis=0, time_axis=1),
    case("DFT", normal(2, 5, 2), i64(8), i64(1), inverse=1),
    case("DFT", normal(2, 8, 1), None, i64(-2), onesided=1),  # onnxruntime is noisy at odd lengths; see the sweep.
    case("STFT", normal(2, 20, 1), i64(3), normal(8)),
    case("STFT", normal(1, 20, 2), i64(5), None, i64(6), onesided=0),
    case("BlackmanWindow", i64(7), periodic=0, output_datatype=11),
    case("MelWeightMatrix", i64(10), i64(128), i64(16000), f32(60), f32(7000)),
    tf_idf("TF", 1),
    tf_idf("IDF", 2, weights=[0.5, 1.5, 2, 3, 4]),
    tf_idf("TFIDF", 1, weights=[0.5, 1.5, 2, 3, 4]),
]
QUANTISED = [
    case("QuantizeLinear", f32([0.5, 1.5, 2.5, -0.5, 1e9, -1e9]), f32(1), i8(3), opset=10),
    case("QuantizeLinear", x, f32([0.1, 0.2, 0.3, 0.4]), u8([1, 100, 3, 200]), opset=13, axis=-1),
    case("QuantizeLinear", x, np.abs(normal(2, 2, 4)) / 50, block_size=2, output_dtype=onnx.TensorProto.INT16),
    case("DequantizeLinear", i32([2**30 + 1, -5]), f32(0.5), opset=10),
    case("DequantizeLinear", codes(2, 3), f16([0.1, 0.2]), u8([7, 200]), axis=0),
    case("DynamicQuantizeLinear", np.zeros(3, np.float32), outputs=3),
    case("DynamicQuantizeLinear", -np.abs(x), outputs=3),
    case("MatMulInteger", codes(2, 3, 40), codes(40, 5), u8(9), codes(5)),
    case(
        "QLinearMatMul", codes(3, 8), f32(0.02), u8(100), codes(8, 2), f32([0.01, 0.03]), u8([9, 130]), f32(0.1), u8(99)
    ),
    case(
        "ConvInteger", codes(1, 4, 6, 5), codes(4, 2, 3, 3), u8(7), u8(120), group=2, pads=[1, 0, 2, 1], strides=[2, 1]
    ),
    case(
        "QLinearConv",
        *(codes(1, 2, 7), f32(0.02), u8(128), codes(3, 2, 3), f32([0.01, 0.02, 0.03]), u8([128] * 3), f32(0.1), u8(90)),
        i32([500, -900, 0]),
        auto_pad="SAME_LOWER",
    ),
    case("com.microsoft.DynamicQuantizeMatMul", x, codes(4, 5), f32(0.01), u8(128), normal(5)),
    case(
        "com.microsoft.MatMulIntegerToFloat", codes(3, 4), codes(4, 2), f32(0.1), f32([0.01, 0.02]), u8(3), u8([1, 2])
    ),
    case("com.microsoft.QGemm", codes(3, 4), f32(0.02), u8(9), codes(2, 4), f32(0.01), u8(99), i32([5, 6]), transB=1),
    case("com.microsoft.QLinearAdd", codes(3, 4), f32(0.11), u8(9), codes(4), f32(0.07), u8(200), f32(0.23), u8(50)),
    case("com.microsoft.QLinearSigmoid", codes(9), f32(0.05), u8(128), f32(1 / 256), u8(0)),
    case("com.microsoft.QLinearGlobalAveragePool", codes(1, 2, 3, 3), f32(0.05), u8(128), f32(0.03), u8(100)),
    case(
        "com.microsoft.QLinearConcat", f32(0.13), u8(9), codes(2), f32(0.1), u8(0), codes(3), f32(0.2), u8(77), axis=0
    ),
    case("com.microsoft.MatMulNBits", normal(2, 40), codes(3, 3, 8), normal(9) / 9, codes(6), K=40, N=3, block_size=16),
]


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"), OLD_OPSETS + SPECIAL_VALUES + DTYPES + EMPTY_AND_SCALAR + ATTRIBUTES + QUANTISED
)
def test_an_op_gives_what_onnxruntime_does(op_type, inputs, options):
    """Fed operands go through the compiled kernel, and stored ones are folded on the host where the op allows it."""
    model, feed = one_node(op_type, inputs, **options)
    assert_runs_as_onnxruntime(model, feed)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in feed.items())
    del model.graph.input[:]
    assert_runs_as_onnxruntime(model, {})


def test_the_manual_lists_the_ops_that_are_supported():
    assert onnx_ops.page() == onnx_ops.PAGE.read_text(), "Run `python -m tools.onnx_ops`."


@pytest.mark.parametrize("name", get_args(gguf.Format))
def test_packed_blocks_decode_as_in_the_reference(name):
    data = codes(3 * gguf._BYTES[name])
    data[1::2] &= 0xBF  # No float16 is then infinite.
    data[::17] = data[::17] % 32 + 100 if name == "mxfp4" else data[::17]
    model, feed = one_node(
        "DequantizePacked", [data], opset=29, format=f"gguf:{name}", shape=[3, 256 if "k" in name else 32]
    )
    assert_same(list(graphrt.load(model).run(feed).values()), ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2])
def test_a_cast_to_a_few_bits_is_the_same_compiled_as_on_the_host(dtype):
    values = np.arange(-20, 20, 0.5, np.float32)
    model, feed = one_node("Cast", [values], opset=25, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    low, count = int(ml_dtypes.iinfo(dtype).min), 2 ** ml_dtypes.iinfo(dtype).bits
    for executor in ("direct", "compiled"):
        got = graphrt.load(model, executor=executor).run(feed)["out0"]
        assert got.tolist() == [(int(n) - low) % count + low for n in values]


def test_faint_bins_of_a_spectrum_are_exact():
    signal = np.cos(np.arange(400) * np.pi / 10, dtype=np.float64).astype(np.float32)
    model, feed = one_node("DFT", [signal.reshape(1, -1, 1)], onesided=1)
    got = graphrt.load(model).run(feed)["out0"][0]
    np.testing.assert_allclose(got[:, 0], np.fft.rfft(f64(signal)).real, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("Gather", [x, i64([2])], {}, "index is out of range for an axis of size 2"),
        ("ScatterND", [x, i64([[0, -4]]), normal(1, 4)], {}, "index is out of range for an axis of size 3"),
        ("Div", [i32([1]), i32([0])], {}, "divided by zero"),
        ("Reshape", [x, i64([5, -1])], {}, "reshape op 'out0'"),
        ("Reshape", [empty, i64([0, 0, -1])], {}, "cannot be inferred"),
        ("Tile", [x, i64([1, -3, 1])], {}, "cannot be negative"),
        ("Add", [x, f64(1)], {}, "float32 and float64"),
        ("Concat", [x, normal(0, 3, 4), matrix], {"axis": 0}, "concat op 'out0'"),
        ("Pad", [x, i64([0] * 6)], {"mode": "mirror"}, "Pad node 'out0': mode='mirror' is not supported"),
        ("Relu", [x], {"slope": 2}, "The attribute 'slope' is not supported"),
        ("Add", [x, x], {"opset": 6}, r"not supported: Add at opset 6 \(1\)"),
        ("Relu", [x], {"opset": NEWEST_OPSET + 1}, "Upgrade graphrt"),
        ("DequantizePacked", [u8([])], {"opset": 29, "format": "gguf:iq1_s", "shape": [0]}, "'gguf:iq1_s' is not"),
    ],
)
def test_what_is_wrong_or_unsupported_is_refused_by_name(op_type, inputs, options, message):
    model, feed = one_node(op_type, inputs, **options)
    with pytest.raises(graphrt.GraphrtError, match=message):
        graphrt.load(model).run(feed)


def test_random_ops_follow_their_distributions_and_the_seed():
    model = graphrt.load(
        parsed("""g (float[n] p) => (uniform, gauss, coin, classes, dropped, kept, fixed)
        <float ratio = {0.25}, bool training = {1}, float[1, 2] logits = {0, 1.0986123}> {
            uniform = RandomUniformLike <low = 2.0, high = 4.0> (p)
            gauss = RandomNormal <shape = [20000], mean = 1.0, scale = 3.0> ()
            coin = Bernoulli (p)
            classes = Multinomial <sample_size = 20000> (logits)
            dropped, kept = Dropout (p, ratio, training)
            fixed = RandomNormalLike <seed = 5.0> (p)
        }""")
    )
    feed = {"p": np.full(20000, 0.3, np.float32)}
    first, again, other = (model.run(feed, seed=seed) for seed in (1, 1, 2))
    means = {"uniform": 3, "gauss": 1, "coin": 0.3, "classes": 0.75, "dropped": 0.3, "kept": 0.75, "fixed": 0}
    for name, mean in means.items():
        assert abs(first[name].mean() - mean) < 4 * first[name].std() / 20000**0.5, name
        assert np.array_equal(first[name], again[name])
        assert np.array_equal(first[name], other[name]) == (name == "fixed")
    assert abs(first["gauss"].std() - 3) < 0.1
    np.testing.assert_allclose(first["dropped"], first["kept"] * 0.4, rtol=1e-6)
    assert jax.jit(model.apply)(model.params, feed)["classes"].dtype == np.int32
