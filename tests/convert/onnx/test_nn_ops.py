"""Neural-network ops against onnxruntime, in the forms that the standard's own cases leave out."""

import itertools

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import graphrt

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def int32(*values):
    return np.array(values, np.int32)


def codes(*shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def case(op_type, *inputs, outputs="y", opset=22, **attrs):
    """One node. The first input is fed, unless it is int4, and the others are stored. A dash omits an output."""
    return pytest.param(op_type, inputs, outputs, opset, attrs, id=op_type)


def model_of(op_type, inputs, outputs, opset, attrs):
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    results = ["" if name == "-" else name for name in outputs.split()]
    domain, _, op_type = op_type.rpartition(".")
    fed = int(inputs[0].dtype != ml_dtypes.int4)
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain and "com.microsoft", **attrs)],
        "node",
        [helper.make_tensor_value_info("in0", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), inputs[0].shape)] * fed,
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [
            numpy_helper.from_array(np.asarray(value), name)
            for name, value in zip(names[fed:], inputs[fed:], strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


image, line, tokens = normal(2, 4, 7, 9), normal(2, 4, 11), normal(2, 3, 32)
regions = floats([0.5, 1, 6.2, 5], [-3, -2, 20, 9], [4, 4, 4.2, 4.1], [2, 0, 8, 3])
angles = normal(12, 8)
cos, sin = np.cos(angles), np.sin(angles)
key_mask = int32([1, 1, 1], [1, 1, 0])
projection = (normal(32, 96) / 6, normal(96))
corners = rng.uniform(0, 6, (2, 40, 4)).astype(np.float32)


def cell(gates, directions):
    weights = [normal(directions, 3 * gates, size) for size in (4, 3)]
    return normal(5, 3, 4), *weights, normal(directions, 6 * gates), int32(5, 2, 0), normal(directions, 3, 3)


def quantized_lstm(directions, *columns):
    """Small weights, since onnxruntime's 8-bit products saturate on some processors."""
    x, _, _, bias, _, h = cell(4, directions)
    weights = [codes(directions, size, 12, dtype=np.int8) // 4 for size in (4, 3)]
    scale, zero = normal(directions, *columns) / 30, np.zeros((directions, *columns), np.int8)
    inputs = (x[:, :1], *weights, bias, None, h[:, :1], None, None, scale, zero, 2 * scale, zero)
    direction = ("forward", "bidirectional")[directions - 1]
    return case("ms.DynamicQuantizeLSTM", *inputs, outputs="y h c", hidden_size=3, direction=direction)


def resize(mode, coordinates, scales=None, sizes=None, **attrs):
    given = (floats(), floats(1, 1, *scales)) if scales else (None, None, np.array([2, 4, *sizes]))
    return case("Resize", image, *given, mode=mode, coordinate_transformation_mode=coordinates, **attrs)


def grouped(time, past, last, *more, **attrs):
    """GroupQueryAttention with two query heads that share one key head."""
    q, k, v = normal(len(last), time, 32), normal(len(last), time, 16), normal(len(last), time, 16)
    caches = [normal(len(last), 1, past, 16) for _ in range(2)]
    inputs = (np.concatenate([q, k, v], 2), None, None) if attrs.pop("packed", False) else (q, k, v)
    lengths = int32(*last), np.int32(max(last) + 1)
    return case("ms.GroupQueryAttention", *inputs, *caches, *lengths, *more, num_heads=2, kv_num_heads=1, **attrs)


CASES = [
    case("Conv", line, normal(6, 2, 4), normal(6), group=2, strides=[2], auto_pad="SAME_LOWER"),
    case("Conv", normal(1, 2, 4, 5, 6), normal(3, 2, 2, 3, 2), dilations=[2, 1, 2], pads=[1, 0, 2, 0, 1, 1]),
    case(
        "ConvTranspose",
        image,
        normal(4, 3, 3, 2),
        normal(6),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 2, 1],
        output_padding=[1, 2],
    ),
    case("ConvTranspose", image, normal(4, 2, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", image, normal(4, 2, 3, 4), strides=[2, 2], output_shape=[14, 17]),
    case("ConvTranspose", line, normal(4, 2, 3), strides=[2], dilations=[3], pads=[8, 1]),
    case("ConvTranspose", line, normal(4, 2, 2), strides=[3], auto_pad="SAME_UPPER"),
    case(
        "DeformConv",
        image,
        normal(4, 2, 2, 2),
        normal(2, 16, 4, 8),
        normal(4),
        normal(2, 8, 4, 8),
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 0, 0],
    ),
    case("MaxPool", image, outputs="y i", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    case("MaxPool", image, outputs="y i", kernel_shape=[2, 2], dilations=[2, 3], storage_order=1),
    case("MaxPool", (image * 40).astype(np.int8), kernel_shape=[3, 3], auto_pad="SAME_UPPER", strides=[2, 2]),
    case(
        "AveragePool", image, kernel_shape=[3, 4], strides=[3, 2], pads=[1, 0, 1, 0], ceil_mode=1, count_include_pad=1
    ),
    case("AveragePool", image, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
    case("AveragePool", normal(1, 2, 2, 8), kernel_shape=[3, 2], strides=[3, 2], opset=11),
    case("LpPool", line, kernel_shape=[3], strides=[3], p=3, ceil_mode=1),
    case("GlobalLpPool", image, p=3, opset=18),
    *(case(op_type, image, axis=2, opset=11) for op_type in ("Softmax", "LogSoftmax", "Hardmax")),
    case("BatchNormalization", normal(5, 4), normal(4), normal(4), normal(4), normal(4) ** 2),
    case("BatchNormalization", line, *(normal(4, 11) ** 2 for _ in range(4)), spatial=0, opset=7),
    case("InstanceNormalization", line, normal(4), normal(4)),
    case("LayerNormalization", image + 10, normal(7, 9), normal(7, 9), axis=2, outputs="y - inverse"),
    case("SimplifiedLayerNormalization", tokens, normal(32), epsilon=1e-3),
    case("LRN", image, size=3, alpha=0.7),
    *(
        resize(mode, coordinates, **target)
        for mode, coordinates, target in itertools.product(
            ("nearest", "linear", "cubic"),
            ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
            ({"scales": (2, 3)}, {"sizes": (3, 20)}),
        )
    ),
    resize("nearest", "asymmetric", sizes=(46, 82), nearest_mode="floor"),
    resize("nearest", "tf_half_pixel_for_nn", scales=(0.6, 1.7), nearest_mode="ceil", opset=11),
    resize("linear", "half_pixel_symmetric", scales=(0.6, 1.7)),
    resize("linear", "half_pixel", scales=(1.1, 1)),
    resize("linear", "pytorch_half_pixel", sizes=(1, 4)),
    resize("cubic", "half_pixel", sizes=(3, 4), antialias=1, cubic_coeff_a=-0.5, exclude_outside=1),
    resize("linear", "half_pixel", sizes=(3, 14), antialias=1),
    resize("linear", "half_pixel", scales=(1.1, 2)),
    case("Resize", image, floats(1, 1, 0.6, 2.5), opset=10),
    case("Upsample", image, floats(1, 1, 2, 1.5), mode="linear", opset=9),
    case("Upsample", image, scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    *(
        case("GridSample", image, 2 * normal(2, 5, 6, 2), mode=mode, padding_mode=padding, align_corners=index % 2)
        for index, (mode, padding) in enumerate(
            itertools.product(("nearest", "linear", "cubic"), ("zeros", "border", "reflection"))
        )
    ),
    case(
        "RoiAlign", image, regions, np.array([1, 0, 0, 1]), output_height=2, output_width=3, spatial_scale=0.8, opset=16
    ),
    case("RoiAlign", image, regions, np.array([1, 0, 0, 1]), output_height=3, sampling_ratio=2, mode="max", opset=10),
    case("MaxRoiPool", image, np.c_[floats(1, 0, 0, 1), regions], pooled_shape=[3, 2], spatial_scale=0.9, opset=21),
    case("NonMaxSuppression", corners, normal(2, 3, 40), np.array([9]), floats(0.2), floats(-0.5)),
    case("NonMaxSuppression", corners - 1, normal(2, 1, 40), np.array([2**63 - 1]), floats(0.3), center_point_box=1),
    case("RNN", *cell(1, 2), outputs="y h", hidden_size=3, direction="bidirectional", activations=["Relu", "Tanh"]),
    case("GRU", *cell(3, 2), outputs="y h", hidden_size=3, direction="bidirectional", linear_before_reset=1),
    case("GRU", *cell(3, 1), outputs="- h", hidden_size=3, direction="reverse", clip=0.8),
    case("LSTM", *cell(4, 2), normal(2, 3, 3), normal(2, 9), outputs="y h c", hidden_size=3, direction="bidirectional"),
    case("LSTM", *cell(4, 1), outputs="y h c", hidden_size=3, input_forget=1, clip=0.8),
    case(
        "LSTM",
        *cell(4, 1),
        hidden_size=3,
        activations=["HardSigmoid", "Tanh", "ScaledTanh"],
        activation_alpha=[0.3, 0.7],
        activation_beta=[0.4, 1.5],
    ),
    case("Attention", normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 8), normal(2, 1, 3, 5), opset=23),
    # onnxruntime's fusions.
    case("ms.Gelu", tokens),
    case("ms.BiasGelu", tokens, normal(32)),
    case("ms.FastGelu", tokens, normal(32)),
    case("ms.QuickGelu", tokens, alpha=1.3),
    case("ms.FusedMatMul", normal(3, 2, 4, 5), normal(2, 4, 6, 3), alpha=0.5, transBatchA=1, transA=1, transB=1),
    case("ms.FusedGemm", normal(3, 4), normal(5, 4), normal(5), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("ms.FusedConv", image, normal(4, 4, 1, 1), normal(4), normal(2, 4, 7, 9), activation="Relu"),
    case("ms.FusedConv", image, normal(2, 4, 3, 3), activation="Clip", activation_params=[0.0, 6.0]),
    case("ms.FusedConv", image, normal(2, 4, 3, 3), activation="HardSigmoid", activation_params=[0.1, 0.4]),
    case("ms.SkipLayerNormalization", tokens, normal(3, 32), normal(32), normal(32), normal(32), outputs="y - - sum"),
    case("ms.SkipSimplifiedLayerNormalization", tokens, normal(2, 3, 32), normal(32), outputs="y - - sum"),
    case(
        "ms.EmbedLayerNormalization",
        int32([4, 0, 2], [1, 3, 3]),
        1 - key_mask,
        normal(5, 8),
        normal(6, 8),
        normal(2, 8),
        normal(8),
        normal(8),
        key_mask,
        outputs="y lengths sum",
    ),
    case(
        "ms.EmbedLayerNormalization",
        int32([4, 0, 2]),
        None,
        normal(5, 8),
        normal(6, 8),
        None,
        normal(8),
        normal(8),
        None,
        int32([5, 1, 2]),
        outputs="y lengths",
    ),
    case("ms.Attention", tokens, *projection, int32(3, 2), num_heads=2),
    case("ms.Attention", tokens, *projection, int32(3, 2, 1, 0), None, normal(1, 2, 3, 3), num_heads=2, scale=0.1),
    case("ms.Attention", tokens, normal(32, 40) / 6, normal(40), key_mask, num_heads=2, qkv_hidden_sizes=[8, 8, 24]),
    case(
        "ms.Attention",
        tokens,
        *projection,
        np.c_[key_mask, key_mask],
        normal(2, 2, 2, 3, 16),
        outputs="y present",
        num_heads=2,
        unidirectional=1,
    ),
    case(
        "ms.QAttention",
        (tokens * 20 + 100).astype(np.uint8),
        (projection[0] * 60).astype(np.int8),
        projection[1],
        np.float32(0.05),
        np.float32(0.02),
        key_mask,
        np.uint8(100),
        np.int8(1),
        num_heads=2,
    ),
    case("ms.MultiHeadAttention", tokens, normal(2, 3, 32), normal(2, 3, 16), normal(80), key_mask, num_heads=2),
    case("ms.MultiHeadAttention", tokens, normal(2, 2, 5, 16), normal(2, 2, 5, 16), normal(96), num_heads=2),
    case(
        "ms.MultiHeadAttention",
        tokens,
        normal(2, 3, 32),
        normal(2, 3, 32),
        None,
        None,
        normal(2, 1, 3, 7),
        normal(2, 2, 4, 16),
        normal(2, 2, 4, 16),
        outputs="y k v",
        num_heads=2,
        unidirectional=1,
    ),
    *(
        case("ms.MatMulBnb4", normal(2, 5), codes(18), normal(3), K=5, N=7, block_size=16, quant_type=kind)
        for kind in (0, 1)
    ),
    case("ms.GatherBlockQuantized", codes(5, 24), int32([4, -2], [0, 0]), normal(5, 3), codes(5, 2), block_size=16),
    case("ms.GatherBlockQuantized", codes(5, 32), int32(3), normal(5, 2), block_size=16, bits=8),
    case(
        "ms.GatherBlockQuantized",
        codes(20, 3, dtype=ml_dtypes.int4),
        int32(2, 0),
        normal(2, 3),
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
    ),
    case(
        "ms.QEmbedLayerNormalization",
        int32([4, 0, 2], [1, 3, 3]),
        1 - key_mask,
        codes(5, 8),
        codes(6, 8),
        codes(2, 8),
        codes(8),
        codes(8),
        key_mask,
        *normal(5) / 50,
        *codes(5),
        outputs="y lengths",
    ),
    quantized_lstm(1),
    quantized_lstm(2, 12),
    case("ms.MultiHeadAttention", tokens[:, :1], tokens, normal(2, 3, 32), num_heads=2, unidirectional=1),
    case("ms.RotaryEmbedding", tokens, np.array([4]), cos, sin),
    case(
        "ms.RotaryEmbedding",
        tokens,
        np.array([[3, 0, 7], [1, 2, 3]]),
        cos[:, :4],
        sin[:, :4],
        num_heads=2,
        rotary_embedding_dim=8,
        interleaved=1,
    ),
    grouped(4, 0, [3, 3], cos, sin, outputs="y k v", do_rotary=1),
    grouped(1, 5, [5, 2], cos, sin, outputs="y k v", do_rotary=1, rotary_interleaved=1, packed=True),
    grouped(3, 4, [6], outputs="y k v", local_window_size=3, softcap=2.0),
    grouped(1, 2, [2], outputs="y k v", local_window_size=0),
    grouped(1, 9, [4, 6], outputs="y k v", smooth_softmax=1),
    grouped(2, 3, [4], None, None, None, normal(1, 2, 2, 5), normal(2), outputs="y k v"),
]


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "opset", "attrs"), CASES)
def test_matches_onnxruntime(op_type, inputs, outputs, opset, attrs):
    model = model_of(op_type, inputs, outputs, opset, attrs)
    feeds = {"in0": inputs[0]} if model.graph.input else {}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for found, wanted in zip(graphrt.load(model).run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "message"),
    [
        ("Conv", (image, normal(2, 3, 1, 1)), {}, "3 channels"),
        ("Conv", (image, normal(2, 4, 8, 1)), {"strides": [2, 2]}, "too small"),
        ("MaxPool", (image,), {"kernel_shape": [2]}, "needs 2 values"),
        ("Resize", (image, None, floats(2, 2)), {}, "4 positive scales"),
        ("Resize", (image, None, floats(1, 1, 2, 2)), {"mode": "lanczos"}, "lanczos"),
        ("RoiAlign", (image, regions, np.array([0, 0, 0, 2])), {}, "batch index"),
        ("RNN", cell(1, 1), {"activations": ["Swish"]}, "swish"),
        ("NegativeLogLikelihoodLoss", (normal(2, 3), np.array([0, 3])), {}, "outside the 3 classes"),
        ("ms.RotaryEmbedding", (tokens, np.array([10]), cos, sin), {}, "12 rows"),
        ("ms.Attention", (tokens, *projection), {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
    ],
)
def test_refuses_by_name(op_type, inputs, attrs, message):
    with pytest.raises(graphrt.GraphrtError, match=message):
        graphrt.load(model_of(op_type, inputs, "y", 22, attrs)).run({"in0": inputs[0]})
