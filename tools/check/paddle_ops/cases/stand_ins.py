"""Ops that Paddle's CPU builds cannot write or run. The expected results come from other ops that mean the same."""

import itertools
import json
from pathlib import Path

import paddle
import paddle.nn.functional as F
from case import LEGACY, add, case, constant, floats, given, raw, retired
from paddle import _C_ops

PADS = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}


def newer_ops(x):
    padded = [F.pad(x, [2, 0, 1, 2], mode, 1.5) for mode in PADS.values()]
    return [padded, x.flatten(0, 1).flatten(1), x.squeeze(1), x.unsqueeze(2)]


@case(floats(2, 1, 3, 4), only="legacy", like=newer_ops)
def retired_ops(x):
    return [
        [
            retired("pad2d", {"X": x}, {"Out": [2, 1, 6, 6]}, paddings=[1, 2, 2, 0], mode=mode, pad_value=1.5)
            for mode in PADS
        ],
        retired("flatten", {"X": x}, {"Out": [2, 12]}, axis=2),
        [
            retired("squeeze", {"X": x}, {"Out": [2, 3, 4]}, axes=[1]),
            retired("unsqueeze", {"X": x}, {"Out": [2, 1, 1, 3, 4]}, axes=[2]),
        ],
    ]


def normed(x, axes):
    return x * paddle.rsqrt((x * x).mean(axes, keepdim=True) + 0.001)


def fused_by_formula(x, scale, grid):
    total = x + x * x + scale
    return [normed(x, [-1]) * scale, normed(total, [-1]) * scale + scale * 2, total, normed(x, [1, 2]) * grid]


@case(floats(-2, 3, 4), floats(4), floats(3, 4), like=fused_by_formula)
def fused_rms_norms(x, scale, grid):
    def fused(weight, axis, **added):
        count = 2 if added else 1
        if not LEGACY:
            optional = {"norm_bias": None, "epsilon": 0.001, "begin_norm_axis": axis} | added
            return paddle.incubate.nn.functional.fused_rms_norm(x, weight, **optional)[:count]
        outputs = dict.fromkeys(["out", "residual_out"][:count], x.shape)
        return retired(
            "rms_norm", {"x": x, "norm_weight": weight} | added, outputs, epsilon=0.001, begin_norm_axis=axis
        )

    return [fused(scale, 2), fused(scale, 2, norm_bias=scale * 2, bias=scale, residual=x * x), fused(grid.flatten(), 1)]


def edited(change):
    """A rewrite of a PIR file that puts `change(op)` in place of each op."""

    def rewrite(prefix, sample):
        path = Path(f"{prefix}.json")
        document = json.loads(path.read_text())
        block = document["program"]["regions"][0]["blocks"][0]
        block["ops"] = [new for op in block["ops"] for new in change(op)]
        path.write_text(json.dumps(document))

    return rewrite


def as_rms_norm(op):
    """A CPU build cannot even write the op, so a layer norm is given its operands and attributes."""
    if op["#"] != "1.layer_norm":
        return [op]
    attrs = {attr["N"]: attr for attr in op["A"]}
    sizes = op["O"][0]["TT"]["D"][1][attrs["begin_norm_axis"]["AT"]["D"] :]
    shape = {"N": "normalized_shape", "AT": {"#": "0.a_array", "D": [{"#": "0.a_i64", "D": n} for n in sizes]}}
    return [op | {"#": "1.rms_norm", "I": op["I"][:2], "O": op["O"][:2], "A": [shape, attrs["epsilon"]]}]


def as_internal_op(op):
    """Paddle's own passes write these two, and Python has no function for them."""
    if op["#"] == "0.split":
        indices = ({"N": "index", "AT": {"#": "0.a_i32", "D": index}} for index in itertools.count())
        return [op | {"#": "0.slice", "A": [index], "O": [y]} for index, y in zip(indices, op["O"], strict=False)]
    return [op | {"#": "1.shape_broadcast"} if op["#"] == "1.maximum" else op]


add(
    "internal_ops",
    lambda x, y: [paddle.split(x, 3, 1), paddle.maximum(paddle.shape(x), paddle.shape(y))],
    [floats(-1, 6), floats(-4, 1)],
    only="pir",
    like=lambda x, y: [paddle.split(x, 3, 1), paddle.shape(x + y)],
    rewrite=edited(as_internal_op),
)
add(
    "rms_norms",
    lambda x, scale: [F.layer_norm(x, 4, scale, None, 0.001), F.layer_norm(x, [3, 4], epsilon=0.001)],
    [floats(-2, 3, 4), floats(4)],
    only="pir",
    like=lambda x, scale: [normed(x, [-1]) * scale, normed(x, [1, 2])],
    rewrite=edited(as_rms_norm),
)


def clipped(rois, info):
    return paddle.minimum(rois, constant([32, 26, 32, 26], "float32") + info[0, 0] * 0).clip(0)


@case(floats(-5, 4, low=-9, high=50), given([[40, 50, 1.5]], "float32"), only="pir", like=clipped)
def clipping(rois, info):
    """Paddle 3 needs a LoD here, which none of its ops gives."""
    return _C_ops.box_clip(rois, info)


def plain_ops(x, a, variance):
    return [F.batch_norm(x, a, variance, a + 1, a), F.leaky_relu(x, 0.2) if LEGACY else [x + 0, x.reshape([-1, 4])]]


@case(floats(-2, 3, 2, 2), floats(3), floats(3, low=0.5), like=plain_ops)
def device_ops(x, a, variance):
    y = F.batch_norm(x, a + 0, variance + 0, a + 1, a)
    if not LEGACY:
        return [y, _C_ops.memcpy_h2d(x, 1), _C_ops.view_shape(x, [-1, 4])]
    y.op.desc._set_attr("retired", "sync_batch_norm")
    return [y, raw("rrelu", {"X": x}, "Out Noise", lower=0.1, upper=0.3, is_test=True)[0]]
