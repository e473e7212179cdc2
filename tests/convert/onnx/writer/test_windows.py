"""Windows and resizing at random settings, where ONNX's attributes and ours differ the most.

The expected values are the kernels', which other tests compare with Paddle and onnxruntime.
"""

import os
import random

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from tests.convert.onnx.writer.running import run, written

DRAWS = int(os.environ.get("GRAPHRT_WINDOW_DRAWS", "25"))


def window(rng, rank):
    attrs = {"strides": [rng.randint(1, 3) for _ in range(rank)], "layout": rng.choice(["nchw", "nchw", "nhwc"])}
    if rng.random() < 0.3:
        attrs["dilations"] = [rng.randint(1, 2) for _ in range(rank)]
    if rng.random() < 0.3:
        return attrs | {"padding": rng.choice(["same_upper", "same_lower"])}
    return attrs | {"pads": [rng.choice([0, 0, 1, 2]) for _ in range(2 * rank)]}


def pool(rng, rank):
    kind = rng.choice(["max_pool", "avg_pool", "avg_pool", "lp_pool"])
    attrs = {
        "kernel": [rng.randint(1, 3) for _ in range(rank)],
        "rounding": rng.choice(["floor", "ceil", "ceil_always"]),
    }
    attrs |= {"avg_pool": {"count_padding": rng.random() < 0.5}, "lp_pool": {"p": rng.choice([2, 1.5])}}.get(kind, {})
    attrs |= window(rng, rank)
    if attrs["rounding"] == "ceil" and "pads" in attrs:  # That is ONNX's rule, and its pads are under the kernel.
        attrs["pads"] = np.minimum(attrs["pads"], np.tile(attrs["kernel"], 2) - 1).tolist()
    return kind, [], attrs


def convolution(rng, rank):
    shape = (2, 2, *(rng.randint(1, 3) for _ in range(rank)))
    operands = [np.linspace(-1, 2, np.prod(shape), dtype="float32").reshape(shape), np.float32([1, -2])]
    if rng.random() < 0.4:
        return "conv", operands, window(rng, rank)
    attrs = window(rng, rank) | {"output_padding": [rng.randint(0, 1) for _ in range(rank)]}
    return "conv_transpose", [*operands, rng.choice([None, [rng.randint(6, 20) for _ in range(rank)]])], attrs


def adaptive(rng, rank):
    size = [rng.randint(1, 6) for _ in range(rank)]
    if rng.random() < 0.3:
        return "adaptive_pool_indices", [size], {}
    return "adaptive_pool", [size], {"mode": rng.choice(["avg", "max"]), "layout": rng.choice(["nchw", "nhwc"])}


def resize(rng, rank):
    """As Paddle's interpolation ops are lowered."""
    mode = rng.choice(["nearest", "nearest", "linear", "cubic"])
    scales = np.float32([rng.choice([0.5, 1, 1.3, 2, 3, 41]) for _ in range(rank)])
    coordinates = rng.choice(["align_corners", "asymmetric" if mode != "cubic" else "pytorch_half_pixel"])
    attrs = {"mode": mode, "coordinates": coordinates, "by_ratio": True, "layout": rng.choice(["nchw", "nhwc"])}
    attrs |= {"nearest": "round_prefer_ceil" if coordinates == "align_corners" else "floor", "axes": range(2, 2 + rank)}
    return "resize", rng.choice([[scales], [None, [rng.randint(1, 30) for _ in range(rank)]]]), attrs


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("draw", [pool, convolution, adaptive, resize])
def test_the_written_op_gives_what_the_kernel_does(draw, fixed):
    rng, faults, compared = random.Random(fixed), [], 0
    for number in range(DRAWS):
        rank = rng.choice([1, 2, 2])
        kind, operands, attrs = draw(rng, rank)
        x = np.random.default_rng(number).standard_normal((2, 2, *(rng.randint(5, 11) for _ in range(rank))), "float32")
        dims = [2, 2, *[None] * rank]
        if attrs.get("layout") == "nhwc":
            x, dims = np.moveaxis(x, 1, -1).copy(), [2, *dims[2:], 2]
        b = graphrt.Builder()
        b.output("y", b.op(kind, b.input("x", x.shape if fixed else dims, "float32"), *operands, **attrs))
        try:
            want = graphrt.Model(b.build(), optimize=False).run({"x": x})["y"]
        except GraphrtError:
            continue
        try:
            compared += 1  # A window of padding alone has the lowest float there, and -inf here.
            (got,) = run(written(b.build()), {"x": x})
            np.testing.assert_allclose(*(np.nan_to_num(y, nan=np.nan) for y in (got, want)), 1e-4, 1e-4, strict=True)
        except Exception as error:
            faults.append(f"{kind} {x.shape} {operands[-1:]} {attrs}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)
    assert compared > DRAWS * 0.8
