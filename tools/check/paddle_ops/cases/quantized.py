"""Simulated quantisation: single ops, and what Paddle's own quantiser makes of a network."""

import functools
import shutil
from pathlib import Path

import paddle
from case import LEGACY, add, case, either, floats, ints, raw
from paddle import _C_ops, nn
from paddle.static.quantization import PostTrainingQuantization


@case(floats(-2, 3, 4), floats(3, low=1), floats(1, low=1))
def quantization(x, scales, scale):
    one = paddle.ones([1])
    if not LEGACY:
        linear = [(scales, 1, 8, -128, 127, 0, True, False), (scale, -1, 4, -8, 7, 1, True, False)]
        return [
            # No dequantize_linear: Paddle 3.3.1 runs the kernel of quantize_linear for it.
            [_C_ops.quantize_linear(x, s, s * 0, one, one, *attrs)[0] for s, *attrs in linear],
            _C_ops.fake_quantize_dequantize_abs_max(x, 4, 1)[0],
            _C_ops.fake_channel_wise_quantize_dequantize_abs_max(x, 8, 1, 1)[0],
            _C_ops.fake_quantize_dequantize_moving_average_abs_max(x, scale, one, one, 0.9, 8, True, 1)[0],
        ]
    average = {"X": x, "InScale": scale}
    return [
        [
            raw(name, {"X": x, "Scale": s, "ZeroPoint": s * 0}, "Y", quant_axis=axis, **attrs)
            for name in ("quantize_linear", "dequantize_linear")
            for s, axis in ((scales, 1), (scale, -1))
            for attrs in ({}, {"round_type": 1, "bit_length": 4})
        ],
        raw("fake_quantize_dequantize_abs_max", {"X": x}, "Out OutScale", bit_length=4)[0],
        raw("fake_channel_wise_quantize_dequantize_abs_max", {"X": x}, "Out OutScale", quant_axis=1)[0],
        raw("fake_quantize_dequantize_moving_average_abs_max", average, "Out OutScale", is_test=True)[0],
        raw("moving_average_abs_max_scale", {"X": x}, "Out OutScale", is_test=True)[0],
    ]


def by_channel(x, axis, bit_length, round_type):
    """Exporting makes the legacy op read the scales that it would otherwise write. Paddle 3 crashes on it."""
    helper = paddle.base.layer_helper.LayerHelper("fake_channel_wise_quantize_abs_max")
    scales = paddle.create_parameter([x.shape[axis]], "float32", default_initializer=nn.initializer.Uniform(1, 2))
    y = helper.create_variable_for_type_inference("float32")
    attrs = {"bit_length": bit_length, "round_type": round_type, "quant_axis": axis}
    helper.append_op(type=helper.layer_type, inputs={"X": x}, outputs={"Out": y, "OutScale": scales}, attrs=attrs)
    return y


def dequantized(x, scales):
    return x * scales.reshape([-1, 1]) / 127


@case(floats(-2, 3, 4, low=-127, high=127), floats(3, low=1), only="pir", like=dequantized)
def dequantizing(x, scales):
    one = paddle.ones([1])
    return _C_ops.dequantize_linear(x, scales, scales * 0, one, one, 1, 8, -128, 127, 0, True, False)[0]


@case(
    floats(2, 3, 4), floats(3, low=1), floats(4, low=1), floats(1, low=1), ints(5, 4, low=-128, high=128, dtype="int8")
)
def frozen_quantization(x, rows, columns, scale, codes):
    """The older form, in which a product of whole numbers lies between quantising and dequantising."""
    one, results = paddle.ones([1]), []
    for rounding in ({"bit_length": 8, "round_type": 1}, {"bit_length": 5, "round_type": 0}):
        bits, ties = ({name: value} for name, value in rounding.items())
        stored = {"X": x, "InScale": scale}
        steps, largest = either("fake_quantize_abs_max", {"X": x}, "Out OutScale", **rounding)
        results += [
            [steps, largest, either("fake_dequantize_max_abs", {"X": steps, "Scale": largest}, max_range=127.0)],
            [by_channel(x, axis, **rounding) for axis in (0, 1) if LEGACY],
            either(
                "fake_quantize_range_abs_max",
                *(stored | {"Iter": paddle.ones([1], "int64")}, "Out OutScale OutScales"),
                **{"window_size": 9, **bits, "is_test": True, **ties},
            )[0],
            either(
                "fake_quantize_moving_average_abs_max",
                *(stored | {"InAccum": one, "InState": one}, "Out OutScale"),
                **{"moving_rate": 0.9, **bits, "is_test": True, **ties},
            )[0],
        ]
    channels = [([rows], [8], 1, 1), ([rows, scale], [8, 4], 0, 1), ([columns, scale], [8, 8], 1, 2)]
    return [
        results,
        [
            either(
                "fake_channel_wise_dequantize_max_abs",
                {"X": x, "Scales": s},
                quant_bits=b,
                quant_axis=a,
                x_num_col_dims=n,
            )
            for s, b, a, n in channels
        ],
        either("dequantize_abs_max", {"X": codes, "Scale": scale}, max_range=127.0),
        either("dequantize_log", {"X": codes, "Dict": paddle.linspace(0.5, 9, 128)}),
    ]


def small_network():
    features = nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Conv2D(4, 4, 3, groups=4), nn.MaxPool2D(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(16, 5))


class Samples(list, paddle.io.Dataset):
    pass


def quantize(prefix, sample, **options):
    folder, executor = Path(prefix).parent, paddle.static.Executor(paddle.CPUPlace())
    files = {"model_filename": "model.pdmodel", "params_filename": "model.pdiparams"}
    with paddle.static.scope_guard(paddle.static.Scope()), paddle.static.program_guard(paddle.static.Program()):
        feed = paddle.static.data("x0", sample["x0"].shape)
        quantizer = PostTrainingQuantization(
            executor,
            str(folder),
            scope=paddle.static.global_scope(),
            data_loader=paddle.io.DataLoader(
                Samples([sample["x0"]]), places=paddle.CPUPlace(), batch_size=None, feed_list=[feed], return_list=False
            ),
            algo="abs_max",
            quantizable_op_type=["conv2d", "depthwise_conv2d", "matmul_v2"],
            **files,
            **options,
        )
        quantizer.quantize()
        shutil.rmtree(folder)
        quantizer.save_quantized_model(str(folder), **files)


QUANTIZERS = {
    "by_channel": {"activation_quantize_type": "range_abs_max"},
    "by_tensor": {"activation_quantize_type": "moving_average_abs_max", "weight_quantize_type": "abs_max"},
    "linear": {"onnx_format": True},
}
for name, options in QUANTIZERS.items():
    rewrite = functools.partial(quantize, **options)
    add(f"quantized_{name}", small_network, [floats(-2, 3, 8, 8)], only="legacy", is_network=True, rewrite=rewrite)
