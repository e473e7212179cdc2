"""onnxruntime's own ops, and those that left the standard, input by input against onnxruntime."""

import itertools

import numpy as np
import pytest

import graphrt
from tests.convert.onnx.graphs import one_node, onnxruntime_outputs

rng = np.random.default_rng(0)
f32, u8 = np.float32, np.uint8


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def int32(*values):
    return np.array(values, np.int32)


def codes(*shape):
    return rng.integers(0, 256, shape).astype(u8)


def case(op_type, *inputs, outputs=1, opset=21, **attrs):
    name = op_type.replace("ms.", "com.microsoft.")
    return pytest.param(name, inputs, {"outputs": outputs, "opset": opset, **attrs}, id=op_type)


def grouped(time, past, lasts, *, new=None, total=None, outputs=3, **named):
    """GroupQueryAttention with 4 and 2 heads of width 16. Arrays in `named` are its optional inputs."""
    batch, new = len(lasts), time if new is None else new
    caches = [None if past is None else normal(batch, 2, past, 16) for _ in "kv"]
    tables = [normal(16, 8), normal(16, 8)] if named.get("do_rotary") else [None, None]
    optional = [named.pop(name, None) for name in ("positions", "bias", "sink", "", "", "", "", "query_lengths")]
    inputs = [normal(batch, time, 64), normal(batch, new, 32), normal(batch, new, 32), *caches, int32(*lasts)]
    inputs += [np.int32(total or max(lasts) + 1), *tables, *optional]
    return case("ms.GroupQueryAttention", *inputs, outputs=outputs, num_heads=4, kv_num_heads=2, **named)


def linear(q_heads, k_heads, v_heads, per_key):
    q, k, v = normal(2, 3, q_heads * 4), normal(2, 3, k_heads * 4) / 2, normal(2, 3, v_heads * 3)
    gates = -abs(normal(2, 3, v_heads * (4 if per_key else 1))), abs(normal(2, 3, 1 if per_key else v_heads)) / 2
    state = normal(2, v_heads, 4, 3)
    return case("ms.LinearAttention", q, k, v, state, *gates, outputs=2, q_num_heads=q_heads, kv_num_heads=v_heads)


def heads(time, keys, mask=None, past=0, **attrs):
    caches = [normal(2, 2, past, 4) if past else None for _ in "kv"]
    operands = normal(2, time, 8), normal(2, keys, 8), normal(2, keys, 8), normal(24), mask, None, *caches
    return case("ms.MultiHeadAttention", *operands, num_heads=2, **attrs)


def experts(activation, width=6, **attrs):
    layers = normal(4, width, 8), normal(4, width), normal(4, 8, 6), normal(4, 8)
    return case("ms.MoE", normal(2, 3, 8), normal(6, 4), *layers, activation_type=activation, **attrs)


def quantized_experts(bits, block, zeros):
    def layer(rows):
        scales = abs(normal(3, rows, 32 // block) if block else normal(3, rows)) / 2**bits
        return codes(3, rows, 32 * bits // 8), scales, normal(3, rows)

    points = [codes(3, rows, -(-2 * bits // 8)) if block else codes(3, rows * bits // 8) for rows in (64, 32)]
    inputs = normal(5, 32), normal(5, 3), *layer(64), *layer(32), *([None] * 3 + points if zeros else [])
    attrs = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
    return case("ms.QMoE", *inputs, expert_weight_bits=bits, **attrs, **({"block_size": block} if block else {}))


def n_bits(weights, zeros, groups):
    inputs = normal(2, 40), weights, normal(9), zeros, groups, normal(3)
    return case("ms.MatMulNBits", *inputs, K=40, N=3, block_size=16, weight_prepacked=0)


image, nhwc, s, z = normal(2, 3, 6, 7), codes(2, 6, 7, 4), f32(0.11), u8(120)
shuffled = (rng.permutation(40) // 16).astype(np.int32)
OLD = [
    case("ImageScaler", image, scale=0.5, bias=[1.0, 2.0, 3.0], opset=8),
    case("Affine", image, alpha=2.0, beta=-1.0, opset=7),
    case("Scale", image, scale=3.0, opset=9),
    case("Crop", image, border=[1, 2, 0, 1], opset=8),
    case("Crop", image, border=[2, 1, 0, 0], scale=[3, 4], opset=8),
    case("ScaledTanh", image, alpha=2.0, beta=0.5, opset=8),
    case("ParametricSoftplus", image, alpha=2.0, beta=0.5, opset=8),
    case("DynamicSlice", image, [1, -3], [9, -1], [2, 3], opset=9),
    *(
        case("MeanVarianceNormalization", image, across_channels=across, normalize_variance=scaled, opset=8)
        for across, scaled in itertools.product((0, 1), repeat=2)
    ),
    case("ms.ExpandDims", image, np.int32(-2)),
    case("ms.GatherND", image, [[1, 2], [0, 0]]),
    case("ms.Range", np.int32(2), np.int32(7)),
    case("ms.Pad", normal(2, 3), [[0, 1, 2, 0]], f32([3])),
    case("ms.Unique", f32([3, 1, 3, 2, 1]), outputs=3),
    case("ms.MatMulInteger16", np.int16([[300, -2000]]), np.int16([[900], [31]])),
    case("ms.CDist", normal(3, 4), normal(5, 4), metric="euclidean"),
    case("ms.CDist", normal(3, 4), normal(5, 4), metric="sqeuclidean"),
]
ATTENTION = [
    grouped(3, None, [2, 2], do_rotary=1),
    grouped(3, 0, [2, 2], do_rotary=1, positions=np.array([[2, 5, 1], [4, 0, 3]])),
    grouped(3, 2, [4], do_rotary=1, positions=np.array([[2, 5, 1]])),
    grouped(1, 4, [4, 2], do_rotary=1, positions=np.array([[7], [1]])),
    grouped(1, 0, [0, 0], do_rotary=1, positions=np.array([[7], [1]])),
    grouped(3, 3, [2], new=0, do_rotary=1),
    grouped(1, 5, [4, 4], new=0, do_rotary=1, local_window_size=3),
    grouped(2, 5, [4], new=0, do_rotary=1, positions=np.array([[9, 3]])),
    grouped(1, 8, [4, 2], new=0, outputs=3),
    grouped(4, 0, [3, 1], do_rotary=1),
    grouped(4, 6, [3, 3], bias=normal(1, 4, 4, 4)),
    grouped(3, 2, [4], causal=0),
    grouped(3, 0, [2, 1], causal=0),
    grouped(2, 3, [4], outputs=4, qk_output=1, softcap=2.0, bias=normal(1, 1, 2, 5)),
    grouped(2, 7, [4], outputs=4, qk_output=1, local_window_size=2),
    grouped(2, 7, [4], outputs=4, qk_output=2, sink=normal(4)),
    grouped(2, 8, [4, 2], total=8, do_rotary=1, query_lengths=int32(2, 2)),
    grouped(2, 8, [1, 1], total=2, do_rotary=1, query_lengths=int32(2, 2), positions=np.array([[3, 9], [5, 1]])),
    *(
        linear(*counts, per_key)
        for counts in ((2, 2, 4), (4, 2, 2), (4, 1, 2), (2, 1, 4), (4, 2, 4))
        for per_key in (0, 1)
    ),
    heads(3, 5, int32(2, 5, 0, 3, 6, 0, 5, 10)),
    heads(3, 5, int32(2, 5)),
    heads(3, 5, rng.integers(0, 2, (2, 3, 5)).astype(np.int32) | int32(1, 0, 0, 0, 0), mask_filter_value=-3.0),
    heads(3, 5, unidirectional=1),
    case(
        "ms.MultiHeadAttention",
        *normal(3, 2, 2, 8),
        None,
        None,
        None,
        *normal(2, 2, 2, 7, 4),
        int32(0),
        num_heads=2,
        outputs=3,
        unidirectional=1,
    ),
    heads(4, 2, unidirectional=1),
    heads(1, 5, unidirectional=1),
    heads(3, 3, int32([0, 1, 1, 1, 1], [1, 1, 1, 1, 0]), past=2, outputs=3),
    heads(3, 3, past=2, outputs=3, unidirectional=1),
    heads(1, 1, int32([0, 1, 1], [1, 1, 1]), past=2, outputs=3, unidirectional=1),
    case("ms.Attention", normal(2, 3, 8), normal(8, 24), normal(24), int32(2, 3, 0, 3, 6, 0, 3, 6), num_heads=2),
    case("ms.Attention", normal(2, 3, 8), normal(8, 24), normal(24), int32([1], [1]), num_heads=2, do_rotary=0),
    case("ms.RotaryEmbedding", normal(2, 2, 3, 8), np.array([2]), normal(9, 4), normal(9, 4)),
    case("ms.RotaryEmbedding", normal(2, 3, 16), np.array([2]), normal(9, 4), normal(9, 4), num_heads=2, scale=1.0),
    case("ms.RotaryEmbedding", normal(1, 3, 16), [[2, 0, 1]], normal(9, 4), normal(9, 4), is_packed_batching=1),
    case(
        "ms.RotaryEmbedding",
        normal(2, 2, 3, 8),
        np.array([2]),
        normal(9, 2),
        normal(9, 2),
        num_heads=2,
        rotary_embedding_dim=4,
    ),
]
LAYERS = [
    *(experts(name, k=2) for name in ("relu", "gelu", "silu", "identity")),
    experts("relu", k=3, normalize_routing_weights=1),
    experts("swiglu", 12, swiglu_fusion=1, k=2, activation_alpha=1.7, activation_beta=1.0, swiglu_limit=2.0),
    experts("swiglu", 12, swiglu_fusion=1),
    case(
        "ms.CausalConvWithState",
        normal(2, 5, 2, 3),
        normal(6, 1, 3),
        normal(6),
        normal(2, 4, 2, 3),
        outputs=2,
        channels_last=1,
        dilation=2,
        activation="silu",
    ),
    case(
        "ms.FusedGemm", normal(2, 3), normal(3, 4), activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.3
    ),
    case("ms.FusedMatMul", normal(3, 2, 4, 5), normal(3, 2, 4, 6), transA=1, transBatchA=1, transBatchB=1, alpha=0.5),
    case("ms.SkipLayerNormalization", normal(2, 3, 8), normal(3, 8), normal(8), None, normal(8), outputs=4),
    case("ms.SkipSimplifiedLayerNormalization", normal(2, 3, 8), normal(1, 3, 8), normal(8), normal(8), outputs=4),
    case(
        "ms.EmbedLayerNormalization",
        int32([4, 0, 2], [1, 3, 3]),
        None,
        normal(5, 8),
        normal(6, 8),
        None,
        normal(8),
        normal(8),
        int32([0, 1, 1], [1, 0, 1]),
        int32([5, 1, 2]),
        outputs=3,
    ),
]
QUANTIZED = [
    *(
        quantized_experts(*choice)
        for choice in ((4, 0, False), (8, 0, False), (4, 0, True), (4, 16, False), (4, 16, True))
    ),
    n_bits(codes(3, 3, 8), None, shuffled),
    n_bits(codes(3, 3, 8), normal(9) + 8, shuffled),
    n_bits(codes(3, 0, 8), None, None),
    case("ms.QLinearWhere", image > 0, codes(6, 7), s, z, codes(3, 1, 1), f32(0.07), u8(9), f32(0.13), u8(100)),
    case("ms.QLinearAveragePool", nhwc, s, z, f32(0.0731), z, kernel_shape=[2, 3], channels_last=1),
    case("ms.QLinearGlobalAveragePool", nhwc, s, z, f32(0.031), z, channels_last=1),
    case("ms.QLinearConv", nhwc, s, z, codes(5, 4, 3, 3), s, z, f32(9), z, channels_last=1, pads=[1, 0, 1, 0]),
    case("ms.NhwcMaxPool", nhwc, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    case("ms.QLinearSigmoid", nhwc, f32(0.01), None, f32(0.004), None),
    case(
        "ms.QGemm", codes(2, 3), s, z, codes(4, 3), abs(normal(4)), codes(4), int32(900, 0, -70, 3), transB=1, alpha=0.5
    ),
    case("ms.MatMulIntegerToFloat", codes(2, 3), codes(3, 4), s, normal(4), None, codes(4), normal(4)),
    case("ms.MatMulBnb4", normal(2, 5), codes(18), normal(3), K=5, N=7, block_size=16, quant_type=1, transB=1),
]


def check(op_type, inputs, options, executor):
    model, feed = one_node(op_type, inputs, **options)
    results = graphrt.load(model, executor=executor).run(feed).values()
    for got, want in zip(results, onnxruntime_outputs(model, feed), strict=True):
        scale = float(np.abs(want[abs(want) < 1e3]).max(initial=1)) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5 * scale, strict=True)


CASES = OLD + ATTENTION + LAYERS + QUANTIZED


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_direct(op_type, inputs, options):
    check(op_type, inputs, options, "direct")


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES[::5])
def test_compiled(op_type, inputs, options):
    check(op_type, inputs, options, "compiled")


@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "half_pixel_symmetric", "align_corners"])
def test_nearest_resize_breaks_ties_as_onnxruntime(mode, coordinates):
    attrs = {"nearest_mode": mode, "coordinate_transformation_mode": coordinates}
    sizes = np.random.default_rng(1).integers(2, 60, (12, 2, 3))
    for old, new in [([28, 14, 6], [38, 46, 20]), *sizes]:
        x = np.arange(np.prod(old), dtype=f32).reshape(old)
        model, feed = one_node("Resize", [x, None, None, new], **attrs)
        np.testing.assert_array_equal(graphrt.load(model).run(feed)["out0"], onnxruntime_outputs(model, feed)[0])


def test_packed_projections_of_attention_mean_the_same_as_separate_ones():
    """onnxruntime's CPU kernel does not take the packed forms."""
    q, k, v = parts = normal(3, 2, 3, 2, 4)
    flat = list(parts.reshape(3, 2, 3, 8))
    (want,) = onnxruntime_outputs(*one_node("com.microsoft.MultiHeadAttention", flat, num_heads=2))
    for inputs in ([np.stack([q, k, v], 3)], [flat[0], np.stack([k, v], 3)]):
        model, feed = one_node("com.microsoft.MultiHeadAttention", inputs, num_heads=2)
        np.testing.assert_allclose(graphrt.load(model).run(feed)["out0"], want, atol=1e-5)


def test_attention_normalises_each_head_first():
    """onnxruntime's CPU kernel does not take the weights, so it gets normalised operands."""
    _, inputs, options = grouped(3, 2, [4], do_rotary=1).values
    weights = normal(2, 16)
    split = [x.reshape(1, 3, -1, 16) for x in inputs[:2]]
    scaled = [x / np.sqrt((x * x).mean(-1, keepdims=True) + f32(1e-6)) * w for x, w in zip(split, weights, strict=True)]
    name = "com.microsoft.GroupQueryAttention"
    want = onnxruntime_outputs(*one_node(name, [*(x.reshape(1, 3, -1) for x in scaled), *inputs[2:]], **options))
    model, feed = one_node(name, [*inputs[:14], *weights], **options)
    np.testing.assert_allclose(graphrt.load(model).run(feed)["out0"], want[0], atol=2e-5)
