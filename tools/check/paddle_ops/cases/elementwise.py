"""Arithmetic, activations, reductions and products."""

import paddle
import paddle.nn.functional as F
from case import LEGACY, bools, case, constant, floats, given, ints, raw
from paddle import _C_ops


def each(module, names, *args):
    return [getattr(module, name)(*args) for name in names.split()]


@case(floats(-3, 5, low=-0.9, high=0.9), floats(-3, 5, low=1.1, high=4))
def unary(x, y):
    return [
        each(paddle, "abs sign exp expm1 erf erfinv sin cos tan asin acos atan sinh cosh tanh asinh atanh square", x),
        each(paddle, "floor ceil trunc round", x * 4),
        each(paddle, "reciprocal sqrt rsqrt log log1p log2 log10 lgamma digamma acosh", y),
        each(paddle, "isnan isinf isfinite", paddle.log(paddle.round(x))),
        [paddle.logit(x, 0.1), paddle.logit(1 / y), paddle.pow(y, 2), paddle.pow(y, -1.5), paddle.pow(x, 3)],
    ]


@case(floats(-3, 5), floats(5, low=0.5), floats(-3, 1))
def binary(x, y, z):
    whole = paddle.round(x)
    return [
        each(paddle, "add subtract multiply divide remainder maximum minimum fmax fmin", x, y),
        each(paddle, "equal not_equal less_than less_equal greater_than greater_equal heaviside", whole, z.round()),
        [paddle.pow(y, x), paddle.atan2(x, x * z), paddle.lerp(x, y, z), paddle.add_n([x, whole, x])],
        [paddle.isclose(x, whole, 0.1, 0.2), paddle.allclose(x, whole, atol=0.6), paddle.where(x > 0, x, y)],
        [
            paddle.isclose(x.log(), x.log(), equal_nan=True),
            paddle.masked_fill(x, z > 0, -1e4),
            paddle.nan_to_num(x / whole),
        ],
    ]


@case(ints(-3, 5, low=-20, high=20), ints(5, low=1, high=6), bools(-3, 5), bools(5), ints(4, high=9, dtype="int32"))
def integers(x, y, p, q, small):
    return [
        each(paddle, "add multiply floor_divide remainder maximum bitwise_and bitwise_or bitwise_xor", x, y),
        each(paddle, "logical_and logical_or logical_xor bitwise_and equal", p, q),
        [paddle.logical_not(p), paddle.bitwise_not(x), paddle.abs(x), x / y, x * 0.5, x**2, paddle.divide(x, y)],
        [paddle.clip(x, min=0), paddle.clip(small, max=4), paddle.clip(small, min=2), paddle.scale(x, 2.5, 1.5)],
        [
            paddle.sum(p),
            paddle.sum(small),
            paddle.cumsum(small),
            paddle.max(x, 1),
            paddle.prod(y),
            paddle.increment(y[:1]),
        ],
        [paddle.all(p, 0), paddle.any(p, 1, keepdim=True), paddle.any(p), paddle.logical_and(x, x - 1)],
    ]


@case(floats(-3, 5), ints(5, high=9), floats(5, dtype="float64"), only="pir")
def promotion(x, n, wide):
    return [
        x + wide,
        x > wide,
        paddle.sqrt(n),
        paddle.exp(n),
        paddle.round(x * 100, 1),
        paddle.round(x * 100, -1),
        n**0.5,
    ]


@case(floats(-3, 5), floats(1))
def scale_and_clip(x, k):
    return [
        [paddle.scale(x, 2.0, 3.0), paddle.scale(x, 2.0, 3.0, bias_after_scale=False), paddle.scale(x, k, 1.0)],
        [paddle.clip(x, -0.5, 1), paddle.clip(x, min=k), paddle.clip(x, max=k), paddle.clip(x, min=0)],
        [paddle.cast(x, dtype) for dtype in ("bool", "int32", "int64", "float64")],
        paddle.nn.clip.clip_by_norm(x, 1.0),
    ]


@case(floats(3, 2), floats(3, 2))
def complex_numbers(x, y):
    z = paddle.complex(x, y)
    return [z, paddle.real(z), paddle.imag(z), paddle.conj(z), paddle.abs(z), paddle.as_real(z), paddle.as_complex(x)]


@case(floats(-2, 4, 3, 4, low=-8, high=8), floats(4), floats(1))
def activations(x, slopes, slope):
    names = "relu relu6 sigmoid silu softsign log_sigmoid hardtanh leaky_relu elu celu selu gelu hardsigmoid hardswish"
    return [
        each(
            F, f"{names} swish softplus mish tanhshrink hardshrink softshrink thresholded_relu softmax log_softmax", x
        ),
        [F.hardtanh(x, -2, 3), F.leaky_relu(x, 0.3), F.elu(x, 0.4), F.celu(x, 0.4), F.selu(x, 1.5, 2), F.gelu(x, True)],
        [
            F.hardsigmoid(x, 0.3, 0.4),
            F.softplus(x, 2, 3),
            F.hardshrink(x, 2),
            F.softshrink(x, 2),
            paddle.stanh(x, 0.5, 2),
        ],
        [F.thresholded_relu(x, 3), F.softmax(x, 1), F.log_softmax(x, 0), F.maxout(x, 2), F.maxout(x, 2, -1)],
        [F.prelu(x, slopes), F.prelu(x, slope), F.prelu(x, slopes, "NHWC")],
        [F.dropout(x, 0.3, training=False, mode=mode) for mode in ("upscale_in_train", "downscale_in_infer")],
        F.glu(x),
    ]


@case(floats(-2, 4, 3, 4, low=-8, high=8), floats(1, 4, 3, 4), floats(4), floats(4, 3), only="legacy")
def legacy_elementwise(x, slopes, c, m):
    return [
        raw("prelu", {"X": x, "Alpha": slopes}, mode="element"),
        [raw(f"elementwise_{name}", {"X": x, "Y": y}, axis=1) for name in ("add", "mul", "max") for y in (c, m)],
        [raw("mish", {"X": x}, threshold=1.0), raw("grad_add", {"X": x, "Y": c}), raw("mean", {"X": x})],
        [raw("share_data", {"X": x}), raw("memcpy", {"X": x}, dst_place_type=0), raw("fill_zeros_like", {"X": x})],
        raw("elementwise_add", {"X": m, "Y": m}, axis=1),
        raw("pow", {"X": x, "FactorTensor": constant([2], "float32")}),
        raw("mul", {"X": x, "Y": paddle.reshape(slopes, [12, 2, 2])}, x_num_col_dims=2),
        raw("matmul", {"X": x, "Y": m}, transpose_X=True, transpose_Y=True, alpha=0.5),
        raw("fc", {"Input": x, "W": m, "Bias": c[:3]}, in_num_col_dims=3, activation_type="relu"),
    ]


@case(floats(-2, 4, 6), floats(6), only="pir")
def pir_elementwise(x, w):
    return [
        [_C_ops.swiglu(x, None), _C_ops.swiglu(x, x * 2), _C_ops.mish(x, 1.0), F.thresholded_relu(x, 1.0, 3.0)],
        [F.rrelu(x, 0.1, 0.3, training=False), _C_ops.memcpy(x, 0), _C_ops.memcpy_d2h(x, 0), _C_ops.share_data_(x + 1)],
        paddle.baddbmm(x[:, :, :4], x, x.transpose([0, 2, 1]), beta=0.5, alpha=2.0),
        [_C_ops.linear_v2(x, paddle.outer(w, w + 1), w, flip) for flip in (False, True)],
    ]


@case(floats(-2, 3, 4), given([1], "int64"))
def reductions(x, axis):
    functions = (
        paddle.sum,
        paddle.mean,
        paddle.prod,
        paddle.max,
        paddle.min,
        paddle.amax,
        paddle.amin,
        paddle.logsumexp,
    )
    return [
        [[f(x), f(x, 1), f(x, [0, -1], keepdim=True)] for f in (*functions, paddle.var, paddle.std)],
        [paddle.sum(x, 1, dtype="float64"), paddle.sum(x, axis), paddle.sum(x.sum()), paddle.dist(x, x[:1], 3)],
        [paddle.norm(x, p, 1) for p in (0, 1, 2, 3, float("inf"), -float("inf"))],
        [paddle.norm(x), paddle.norm(x, "fro", [1, 2], keepdim=True), F.normalize(x), F.cosine_similarity(x, x + 1)],
        [
            [f(x), f(x, 1), f(x, -1, keepdim=True, dtype="int32"), f(x, keepdim=True)]
            for f in (paddle.argmax, paddle.argmin)
        ],
        [paddle.cumsum(x), paddle.cumsum(x, 1), paddle.cumprod(x, -1), paddle.sort(x, 1), paddle.argsort(x, 0, True)],
        [paddle.topk(x, 2), paddle.topk(x, 2, 1, largest=False), paddle.topk(x, axis), paddle.kthvalue(x, 2, 1)],
        paddle.kthvalue(x, 3, keepdim=True),
        [
            raw("cumsum", {"X": x}, axis=1, exclusive=True, reverse=True),
            raw("top_k", {"X": x}, "Out Indices:int64", k=2),
            raw("norm", {"X": x}, "Out Norm", axis=1, epsilon=0.1)[0],
        ]
        if LEGACY
        else [
            _C_ops.cumsum(x, 1, False, True, True),
            _C_ops.cumprod(x, 1, True, True),
            _C_ops.norm(x, 1, 0.1, True)[0],
        ],
    ]


@case(floats(-2, 3, 4), floats(-2, 4, 3), floats(4), floats(3, 4), floats(5, 4, 4))
def products(a, b, v, m, w):
    square = paddle.matmul(a, b) + 3 * paddle.eye(3)
    return [
        [square, paddle.matmul(a, b, True, True), paddle.matmul(a, v), paddle.matmul(v, v), paddle.bmm(a, b)],
        [paddle.mv(m, v), paddle.dot(m, m), paddle.dot(v, v), paddle.addmm(v[:3], m, m.t(), 0.5, 2.0)],
        [paddle.einsum("bij,bjk->bki", a, b), paddle.einsum("...j,j", a, v), paddle.einsum("i,j->ij", v, v)],
        [F.bilinear(m, m + 1, w), paddle.cross(m, m * m), paddle.cross(b, b * b, axis=2), F.linear(b, m, v)],
        [paddle.inverse(square), paddle.linalg.det(square), paddle.trace(a, 1, 1, 2), paddle.diagonal(a, -1, 2, 1)],
        [
            paddle.diag(m),
            paddle.diag(m, 2),
            paddle.diag(v, -1, 7),
            paddle.diag(v, 2),
            paddle.tril(a),
            paddle.triu(a, 1),
        ],
    ]


@case(floats(3, 4, 5), ints(6, low=-9, high=9), only="pir")
def pir_statistics(x, n):
    gaps = paddle.sqrt(x + 1.7)
    spreads = [([], False, True, 1.0), ([1, -1], True, False, 0.0), ([0], False, True, 2.0)]
    return [
        [f(x, *attrs) for f in (_C_ops.var, _C_ops.std) for attrs in spreads],
        [paddle.median(gaps, 1), paddle.median(gaps, -2, True, "min"), paddle.median(x, keepdim=True)],
        [_C_ops.nansum(gaps, [1], paddle.float32, True), _C_ops.nansum(gaps, [], paddle.float64, False)],
        [
            paddle.divide(x * 5, x[0] + 3, rounding_mode="trunc"),
            paddle.divide(n, n.abs() % 3 + 2, rounding_mode="trunc"),
        ],
    ]
