"""The table behind test_gradients.py: for every op, rows that exercise its gradient, or the reason why it has none.

A row is `row(kind, *operands, **attributes)`. NumPy arrays become inputs, and the float ones are differentiated. Lists,
numbers and `fixed` arrays become constants. A tuple of arrays becomes a sequence.
"""

from typing import Any, NamedTuple

import numpy as np

import graphrt

rng = np.random.default_rng(0)


class Row(NamedTuple):
    kind: str
    operands: tuple
    attrs: dict
    outputs: int = 1


class fixed(NamedTuple):
    value: Any


def row(kind, *operands, outputs=1, **attrs):
    return Row(kind, operands, attrs, outputs)


def normal(*shape):
    return rng.normal(size=shape)


def between(low, high, *shape):
    return rng.uniform(low, high, shape or (2, 3))


def positive(*shape):
    return between(0.5, 2, *shape)


def boxes(count):
    return np.concatenate([between(0.2, 2, count, 2), between(3, 5.5, count, 2)], axis=1)


def program(names, build):
    b = graphrt.Builder()
    for index, value in enumerate(build(b, *map(b.input, names.split()))):
        b.output(f"out{index}", value)
    return b.build()


x, y = normal(2, 3), normal(2, 3)
z = x + 1j * y
awkward = np.array([[0, 1.3, 1.3], [-3.4, 0, -0.6]])  # With zeros and a tie, where `where` and `max` can lose a slope.
image, cube = normal(2, 4, 5, 6), normal(2, 3, 4)
items = (x, y, normal(2, 3))
queries, keys, values = normal(2, 4, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 3)
steps, state, lengths = normal(4, 2, 3), normal(2, 2), np.array([4, 2])
product = program("a b", lambda b, p, q: [b.op("mul", b.op("sin", p), q)])
difference = program("a b", lambda b, p, q: [b.op("sub", p, q)])
loop_body = program("i go a b", lambda b, i, go, p, q: [go, b.op("mul", b.op("sin", p), q), p])
scan_body = program("a b", lambda b, p, q: [b.op("mul", b.op("sin", p), q), p])


def cell(gates):
    return steps, normal(2 * gates, 3), normal(2 * gates, 2), normal(2 * gates), normal(2 * gates), lengths, state


_SMOOTH = """neg exp expm1 sin cos atan sinh cosh tanh asinh erf sigmoid log_sigmoid softplus softsign silu mish elu
    celu hard_sigmoid hard_swish gelu identity unwrap softmax log_softmax lp_normalize flatten as_matrix transpose
    triangle"""
_REDUCTIONS = "sum max min mean l1 l2"

ROWS = [
    row("as_float", x),
    row("squared_distances", x, normal(4, 3)),
    row("couple_pairs", between(0.1, 0.9, 2, 6), classes=4),
    *(row(kind, awkward) for kind in _SMOOTH.split()),
    *(row(kind, x) for kind in ("abs", "relu", "leaky_relu")),
    *(
        row(kind, positive())
        for kind in ["log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "lgamma", "digamma"]
    ),
    *(row(kind, between(-0.9, 0.9)) for kind in ("tan", "asin", "acos", "atanh", "erfinv")),
    *(row(kind, z) for kind in ("real", "imag", "conj", "abs")),
    *(
        row(kind, x, normal(3))
        for kind in ["add", "sub", "mul", "div", "atan2", "maximum", "minimum", "fmax", "fmin", "grad_add", "prelu"]
    ),
    *(row(kind, 4 * x, positive(3)) for kind in ("mod", "fmod")),
    *(row(f"reduce_{kind}", cube, [0, 2]) for kind in _REDUCTIONS.split()),
    row("acosh", between(1.2, 3)),
    row("add", cube, normal(3), axis=1),
    row("pow", positive(), y),
    row("gelu", x, approximate=True),
    row("affine", x, scale=2.5, shift=1),
    row("complex", x, y),
    row("where", x > 0, x, normal(3)),
    row("clip", x, np.array(-0.3), np.array(0.2)),
    row("cast", x, dtype="complex128"),
    row("cast_like", x, fixed(z)),
    row("saturating_cast", x, fixed(y)),
    row("cumsum", x, 1, exclusive=True, reverse=True),
    row("cumprod", np.array([[2.0, 0, 3, 0], [0.5, -1, 2, 3]]), 1),
    row("logcumsumexp", awkward, axis=1),
    row("reduce_prod", np.array([[2.0, 0, 3], [0, 0, 3], [0.5, -1, 2]]), [1]),
    row("reduce_logsumexp", awkward, [1]),
    # Shapes and indices.
    row("reshape", cube, [4, -1]),
    row("squeeze", normal(2, 1, 3)),
    row("unsqueeze", x, [1]),
    row("expand", normal(3, 1), [2, 3, 2]),
    row("tile", x, [2, 2]),
    row("concat", x, y, axis=1),
    row("stack", x, y),
    row("split", cube, [1, 3], axis=2, outputs=2),
    row("unstack", x, outputs=2),
    row("slice", cube, [3], [0], [2], [-2]),
    row("set_slice", cube, normal(2, 3, 2), [1], [3], [2]),
    row("flip", x, axes=(1,)),
    row("roll", x, [1], axes=(1,)),
    row("pad", x, [1, 0, 0, 2], np.array(0.5)),
    row("pad", x, [1, 0, 0, 2], mode="reflect"),
    row("move_axis", cube, source=0, destination=2),
    row("depth_to_space", image, block=2),
    row("space_to_depth", normal(1, 2, 4, 2), block=2),
    row("reverse_prefix", x, np.array([3, 2])),
    row("write_steps", cube, normal(2, 1, 4), np.array([0, 2]), axis=1),
    row("gather", x, np.array([2, 2, -3]), axis=1),
    row("gather_elements", x, np.array([[0, 0], [2, 1]]), axis=1),
    row("gather_nd", cube, np.array([[0, 1], [0, 1], [1, 2]])),
    *(
        row("scatter_elements", x, np.array([[0, 2], [2, 1]]), normal(2, 2), axis=1, reduction=reduction)
        for reduction in ("none", "add", "mul", "max")
    ),
    *(row("scatter_nd", x, np.array([[1], [1]]), y, reduction=reduction) for reduction in ("add", "mul", "min")),
    row("sort", x, descending=True),
    row("top_k", x, 2),
    # Linear algebra, signals and quantisation.
    row("matmul", cube, normal(5, 4), transpose_b=True),
    row("einsum", cube, x, equation="abc,ab->c"),
    row("det", np.stack([normal(4, 4), normal(4, 4)[[0, 1, 2, 2]], np.ones((4, 4))])),
    row("inverse", normal(3, 3) + 3 * np.eye(3)),
    row("dft", normal(2, 5, 2)),
    row("stft", normal(1, 8, 1), 2, normal(4)),
    row("dequantize", np.arange(6, dtype=np.int8).reshape(2, 3), positive(3), np.ones(3, np.int8)),
    row("gather_quantized", np.arange(8, dtype=np.uint8).reshape(2, 4), np.array([1, 1]), positive(2, 2), block_size=4),
    # Sequences, control flow and calls.
    row("sequence", x, y),
    row("sequence_at", items, 1),
    row("sequence_insert", items, 2 * x, 1),
    row("sequence_put", items, 2 * x, 1),
    row("sequence_erase", items, 0),
    row("sequence_slice", items, 1, 3),
    row("sequence_concat", items, axis=1),
    row("sequence_map", items, 2 * y, body=product, mapped=1),
    row("split_to_sequence", cube, [1, 2], axis=1),
    row("if", np.array(True), x, y, then=product, otherwise=difference),
    row("loop", np.array(3), None, x, y, body=loop_body, carried=1, outputs=2),
    row("scan", normal(4), normal(3, 4), body=scan_body, carried=1, scanned=1, outputs=2),
    row("run_program", x, y, program=product),
    row("run_program_grad", x, y, normal(2, 3), program=product, outputs=2),
    # Neural networks.
    row("conv", image, normal(6, 2, 2, 3), normal(6), groups=2, strides=(2, 1), pads=(1, 0, 0, 2), dilations=(1, 2)),
    row("conv", image, normal(4, 1, 3, 3), groups=4, padding="same_upper"),
    row("conv_transpose", image, normal(4, 3, 2, 2), normal(3), strides=(2, 2)),
    row("conv_transpose", cube, normal(3, 2, 3), strides=(2,), pads=(1, 0), output_padding=(1,)),
    row("causal_conv", cube, normal(3, 1, 2), normal(3), normal(2, 3, 2), dilation=2, outputs=2),
    row("deform_conv", image, normal(2, 4, 2, 2), normal(2, 8, 4, 5), normal(2), positive(2, 4, 4, 5)),
    row("viterbi", normal(2, 3, 4), normal(4, 4), np.array([3, 2]), bounded=True),
    row("im2col", image, kernel=(2, 2)),
    row("col2im", normal(1, 4, 4), [3, 3], [2, 2]),
    row("max_pool", image, kernel=(2, 3), strides=(2, 2), pads=(1, 1, 0, 0), rounding="ceil"),
    row("max_pool", image, kernel=(2, 2), dilations=(2, 1)),
    row("avg_pool", image, kernel=(2, 3), pads=(1, 1, 0, 0), dilations=(2, 1)),
    row("lp_pool", image, kernel=(2, 2), p=3),
    *(row("global_pool", image, mode=mode) for mode in ("avg", "max", "lp")),
    *(row("adaptive_pool", image, [2, 3], mode=mode) for mode in ("avg", "max")),
    row("max_unpool", normal(1, 1, 2), np.array([[[1, 2]]]), kernel=(2,), strides=(2,)),
    row("batch_norm", image, normal(4), normal(4), normal(4), positive(4)),
    row("channel_moments", image, outputs=2),
    row("layer_norm", cube, normal(12), normal(3, 4), axis=1, outputs=3),
    row("rms_norm", cube, normal(4), outputs=2),
    row("group_norm", image, normal(4), normal(4), groups=2),
    row("standardize", cube, axes=(0, 2)),
    row("lrn", image, size=3, alpha=0.5),
    row("resize", image, None, [10, 7], axes=(2, 3)),
    row("resize", image, None, [10, 7], axes=(2, 3), mode="linear"),
    row("resize", image, None, [2, 7], axes=(2, 3), mode="cubic", antialias=True),
    row("grid_sample", image, normal(2, 2, 3, 2)),
    row("grid_sample", cube, 2 * normal(2, 5, 1), mode="cubic", padding="reflection"),
    row("affine_grid", normal(2, 2, 3), [2, 1, 3, 4]),
    row("roi_align", image, boxes(3), np.array([1, 0, 1]), size=(2, 2)),
    row("roi_align", image, boxes(2), np.array([1, 0]), size=(2, 2), samples=2, mode="max"),
    row("roi_pool", image, boxes(2), np.array([1, 0]), size=(2, 2)),
    row(
        "yolo_boxes",
        normal(1, 7, 2, 2),
        np.array([[64, 48]]),
        anchors=(9, 7),
        classes=2,
        threshold=0.3,
        stride=16,
        outputs=2,
    ),
    row("encode_boxes", boxes(3), boxes(3), positive(4)),
    row("decode_boxes", normal(3, 4), boxes(3), positive(4)),
    row("rnn", *cell(1), reverse=True, outputs=2),
    row("gru", *cell(3), outputs=2),
    row("lstm", *cell(4), normal(2, 2), normal(6), outputs=3),
    row("split_heads", cube, heads=2),
    row("projection_bias", cube, normal(4)),
    row("attention", queries, keys, values, normal(3, 5), 1, lengths, normal(4), after=0, softcap=2.0),
    row("extend_cache", keys, normal(2, 2, 1, 4), np.array([5, 2]), 6),
    row("rotary_embedding", queries, normal(6, 2), normal(6, 2), np.array([1]), interleaved=True),
    row(
        "linear_attention",
        cube,
        normal(2, 3, 2),
        normal(2, 3, 3),
        normal(2, 1, 2, 3),
        -positive(2, 3, 1),
        positive(2, 3, 1),
        heads=(2, 1, 1),
        outputs=2,
    ),
    row("nll_loss", cube, np.array([[0, 1, 2, 9], [2, 2, 0, 1]]), positive(3), ignore_index=9),
]

_extremes = np.array([-1e4, -200, -90, 0, 90, 200, 1e4])
_zeros, _masked = np.zeros((1, 2, 2, 2)), np.array([[0.5, -np.inf, 1]])
_SATURATING = "sigmoid log_sigmoid softplus softsign silu mish tanh erf elu celu gelu hard_swish softmax log_softmax"

# Where a textbook formula gives inf or NaN, though the true gradient is finite or 0 is a valid one.
EDGES = [
    *(row(kind, _extremes) for kind in _SATURATING.split()),
    row("gelu", _extremes, approximate=True),
    row("reduce_logsumexp", _extremes),
    row("reduce_logsumexp", _masked),
    row("softmax", _masked),
    row("log_softmax", _masked),
    row("logcumsumexp", np.array([-np.inf, 0.5, -np.inf, 1])),
    *(row(kind, _zeros) for kind in ("abs", "reduce_l1", "reduce_l2", "lp_normalize")),
    *(row(kind, _zeros) for kind in ("layer_norm", "rms_norm", "group_norm", "standardize")),
    row("pow", np.array([0.0, 0, 0, -2]), fixed(np.array([0.0, 1, 2, 3]))),
    row("pow", np.array([0.0, 0]), np.array([1.0, 2])),
    row("asinh", np.array([-1e30, 1e30])),
    row("div", np.array([1e-30]), np.array([1e-25])),
    row("atan2", np.array([1e-25, 1e25]), np.array([1e-25, 1e25])),
    row("fmax", np.array([np.nan, 1]), np.array([2, np.nan])),
    row("lp_pool", _zeros, kernel=(2, 2)),
    row("global_pool", _zeros, mode="lp", p=3),
    row("lrn", _zeros, size=3),
    row("avg_pool", _zeros, kernel=(1, 1), pads=(1, 1, 1, 1)),
    row("max_pool", _zeros - np.inf, kernel=(2, 2), pads=(1, 1, 1, 1)),
    row("gru", np.where(np.arange(4)[:, None, None] < lengths[:, None], steps, np.nan), *cell(3)[1:], outputs=2),
    row("attention", queries, keys, values, None, None, np.array([0, 2])),
    row("attention", queries, keys, values, np.zeros((3, 5), bool)),
    row("attention", queries, keys, values, np.full((3, 5), -np.inf)),
    row("nll_loss", np.array([[-np.inf, 0], [-1, -1]]), np.array([5, 1]), ignore_index=5),
    row("roi_align", image, np.array([[1.0, 1, 1, 1]]), np.array([0]), size=(2, 2)),
    row("roi_pool", image, np.array([[20.0, 20, 30, 30]]), np.array([0]), size=(2, 2)),
    row("grid_sample", image, np.full((2, 1, 1, 2), 1e12)),
]

_ones = np.ones((1, 2, 4, 4))

# Equal elements may share a gradient in any way, but together they must get all of it.
TIES = [
    *(row(kind, x, x) for kind in ("maximum", "minimum", "fmax", "fmin", "clip")),
    *(row(kind, _ones) for kind in ("reduce_max", "reduce_min", "sort")),
    row("top_k", _ones, 2),
    row("scatter_nd", np.ones((2, 3)), np.array([[1], [1]]), np.ones((2, 3)), reduction="max"),
    row("max_pool", _ones, kernel=(2, 2), pads=(1, 1, 0, 0)),
    row("max_pool", _ones, kernel=(2, 2), dilations=(2, 1)),
    row("global_pool", _ones, mode="max"),
    row("adaptive_pool", _ones, [2, 3], mode="max"),
]

_WITHOUT = {
    "Its results are booleans.": """equal not_equal less less_equal greater greater_equal logical_and logical_or
        logical_xor logical_not isnan isinf isfinite reduce_all reduce_any one_hot has_value""",
    "It works on integers or on bits.": """bitwise_and bitwise_or bitwise_xor bitwise_not left_shift right_shift bitcast
        pack unpack count_ngrams dequantize_gguf integer_conv trace_beams key_bias""",
    "Its results are indices or sizes.": """argmax argmin nonzero unique max_pool_indices adaptive_pool_indices shape
        size sequence_length non_max_suppression multiclass_nms pyramid_levels""",
    "It is a step function.": "sign floor ceil trunc round floor_div hardmax quantize dynamic_quantize tree_ensemble",
    "It works on strings, categories or maps.": """find swap_labels zip_map look_up string_concat string_split
        full_match normalize_strings tokenize count_terms murmur_hash decode_image""",
    "It reads only shapes, attributes and static operands.": """constant none range cosine_window mel_filters
        finite_limit prior_boxes random_uniform random_normal""",
    "It draws integers.": "random_categorical",
    "It selects detections on the host.": "matrix_nms region_proposals",
    "Its only float operands are quantisation scales, and it computes in float32.": "integer_matmul dequantize_packed",
    "It reads or writes a file.": "save_combine load_combine",
    "It stops the gradient on purpose.": "stop_gradient",
}
NO_GRADIENT = {kind: reason for reason, kinds in _WITHOUT.items() for kind in kinds.split()}
