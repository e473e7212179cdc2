"""Infinities, repeated indices and exact quotients, on both executors."""

import numpy as np
import pytest

import graphrt
from tests.convert.onnx.graphs import one_node, onnxruntime_outputs
from tests.convert.paddle.files import legacy_op, write_legacy

pytestmark = pytest.mark.parametrize("executor", ["direct", "compiled"])
rng = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
@pytest.mark.parametrize("bounds", [(), (0,), (None, 0)])
def test_a_missing_bound_of_clip_is_finite(executor, dtype, bounds):
    x = np.array([-(2**62), 3, 2**62] if dtype == "i8" else [-np.inf, 3, np.inf], dtype)
    limits = (np.iinfo if dtype == "i8" else np.finfo)(dtype)
    low, high = (*bounds, None, None)[:2]
    want = np.clip(x, limits.min if low is None else low, limits.max if high is None else high)
    model, feed = one_node("Clip", [x, *(None if bound is None else np.array(bound, dtype) for bound in bounds)])
    np.testing.assert_array_equal(graphrt.load(model, executor=executor).run(feed)["out0"], want, strict=True)


def test_the_old_clip_and_the_written_one_are_finite_too(executor, tmp_path):
    source, feed = one_node("Clip", [np.float32([-np.inf, 3, np.inf])], max=0.0, opset=9)
    model, (want,) = graphrt.load(source, executor=executor), onnxruntime_outputs(source, feed)
    model.save(tmp_path / "again.onnx")
    for found in (model, graphrt.load(tmp_path / "again.onnx")):
        np.testing.assert_array_equal(found.run(feed)["out0"], want)


@pytest.mark.parametrize("view", [lambda x: x[::-1, ::-1].copy()[::-1, ::-1], np.asfortranarray])
@pytest.mark.parametrize("kind", ["ScatterElements", "ScatterND"])
def test_the_last_update_wins_however_the_operands_lie(executor, view, kind):
    places, updates = view(rng.integers(0, 3, (6, 6))), view(rng.normal(size=(6, 6)))
    operands = [np.zeros((3, 6)), places] if kind == "ScatterElements" else [np.zeros(3), places[..., None]]
    model, feed = one_node(kind, [*operands, updates])
    want = operands[0].copy()
    for (row, column), place in np.ndenumerate(places):
        want[(place, column)[: want.ndim]] = updates[row, column]
    np.testing.assert_array_equal(graphrt.load(model, executor=executor).run(feed)["out0"], want)


@pytest.mark.parametrize("packed", [True, False])
def test_g_idx_picks_each_columns_zero_point(executor, packed):
    codes, zeros = rng.integers(0, 16, (8, 64), np.uint8), rng.integers(0, 16, (8, 2), np.uint8)
    scales, groups = rng.uniform(0.1, 1, (8, 2)).astype("f"), rng.permutation(np.arange(64, dtype=np.int32) // 32)
    x = rng.standard_normal((3, 64), np.float32)
    nibbles, points = (values[:, ::2] | values[:, 1::2] << 4 for values in (codes, zeros))
    inputs = [x, nibbles.reshape(8, 2, 16), scales, points if packed else zeros.astype("f"), groups]
    model, feed = one_node("com.microsoft.MatMulNBits", inputs, K=64, N=8, bits=4, block_size=32)
    want = x @ ((codes.astype("f") - zeros[:, groups]) * scales[:, groups]).T
    np.testing.assert_allclose(graphrt.load(model, executor=executor).run(feed)["out0"], want, atol=1e-4)


def test_a_whole_quotient_is_exact(executor):
    b = graphrt.Builder()
    b.output("y", b.op("floor", b.op("div", b.input("x", [999], "float32"), np.float32(41))))
    found = graphrt.Model(b.build(), executor=executor).run({"x": np.arange(999, dtype="f") * 41})["y"]
    np.testing.assert_array_equal(found, np.arange(999))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("kind", ["fake_quantize_range_abs_max", "fake_quantize_dequantize_moving_average_abs_max"])
def test_paddles_fake_quantisation_saturates_an_infinity(executor, kind, bits, tmp_path):
    ops = [
        legacy_op("fill_any_like", {"X": "x"}, {"Out": "ones"}, value=2.0),
        legacy_op("reduce_max", {"X": "ones"}, {"Out": "scale"}, reduce_all=True),
        legacy_op(kind, {"X": "x", "InScale": "scale"}, {"Out": "y"}, bit_length=bits),
    ]
    model = graphrt.load(write_legacy(tmp_path / "model.pdmodel", ops), executor=executor)
    top = 2 if "dequantize" in kind else 2 ** (bits - 1) - 1
    np.testing.assert_allclose(model.run({"x": np.float32([np.inf, -3e38])})["y"], [top, -top], rtol=1e-6)
