"""The forms that ops take for a GPU, checked on the CPU: what they lower to, and what they compute."""

import functools
import re

import jax
import numpy as np
import pytest

from graphrt.kernels.arrays import division, on_numpy
from graphrt.kernels.layers import attention
from graphrt.kernels.quantized import quantize
from graphrt.kernels.tensors import index

rng = np.random.default_rng(0)


def lowered(function, *args, platform):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_half_attention_multiplies_in_16_bits_except_on_a_cpu():
    x = np.ones((1, 2, 8, 16), np.float16)
    for platform, dtype in (("cuda", "f16"), ("cpu", "f32")):
        text = lowered(lambda x: attention.attention(x, x, x, after=0)[0], x, platform=platform)
        products = re.findall(r"dot_general.*: \(tensor<[\dx]+(\w+)>", text)
        assert products[-2:] == [dtype] * 2


@pytest.mark.parametrize("masked", [None, bool, np.float32])
def test_half_attention_gives_what_the_plain_form_does(masked, monkeypatch):
    q, k, v = (rng.normal(size=(2, heads, 5, 8)).astype(jax.numpy.bfloat16) for heads in (4, 2, 2))
    mask = masked and rng.random((2, 1, 5, 5)) < 0.5
    mask = np.where(mask, rng.normal(size=5), -np.inf).astype(masked) if masked is np.float32 else mask
    operands, attrs = (q, k, v, mask, None, np.array([5, 3])), {"after": 0, "scale": 0.2}
    with on_numpy():
        want = attention.attention(*operands, **attrs)[0].astype(np.float32)
    monkeypatch.setattr(attention, "on_accelerators", lambda function, _: function())
    found = jax.jit(lambda *operands: attention.attention(*operands, **attrs)[0])(*operands)
    np.testing.assert_allclose(found.astype(np.float32), want, atol=0.03)


@pytest.mark.parametrize("channels", [3, 300, 33_000, 70_000])
def test_an_integer_convolution_is_exact_and_made_of_float_ones(channels):
    x, w = (rng.integers(200, 256, (2, channels, 1)).astype(np.uint8) for _ in "xw")
    zeros = np.uint8(255 * (channels == 300)), np.uint8([0, 255])
    want = (x[..., 0].astype(int) - zeros[0]) @ (w[..., 0].astype(int) - zeros[1][:, None]).T
    np.testing.assert_array_equal(jax.jit(quantize.integer_conv)(x, w, *zeros)[..., 0], want.astype(np.int32))
    text = lowered(quantize.integer_conv, x, w, *zeros, platform="cuda")
    assert set(re.findall(r"convolution.*-> tensor<[\dx]+(\w+)>", text)) == {"f32"}


def test_an_integer_convolution_rounds_an_inexact_sum(monkeypatch):
    exact = quantize.conv
    monkeypatch.setattr(quantize, "conv", lambda *operands, **attrs: exact(*operands, **attrs) - 0.01)
    with on_numpy():
        assert quantize.integer_conv(np.int8([[[3]]]), np.int8([[[5]]])).item() == 15


@pytest.mark.parametrize("ulps", [-2, -1, 1, 2])
def test_an_approximate_quotient_is_corrected(ulps):
    y = np.concatenate([np.arange(1, 5000), rng.normal(size=5000) * 10.0 ** rng.integers(-9, 9, 5000)]).astype("f")
    x = np.concatenate([(np.arange(4999) % 255 + 0.5) * y[:4999], rng.normal(size=5000)]).astype("f")
    rough = ((x / y).view(np.int32) + ulps).view(np.float32)
    np.testing.assert_array_equal(jax.jit(division.corrected)(rough, x, y), x / y)


def test_correcting_leaves_what_is_not_finite_or_tiny():
    x, y = np.meshgrid(*[np.float32([0, -0.0, 1e-30, 1, 3e38, np.inf, np.nan])] * 2)
    rough = np.asarray(jax.numpy.divide(x, y))
    np.testing.assert_array_equal(np.asarray(division.corrected(rough, x, y)).view("i"), rough.view("i"))


def test_a_quotient_is_corrected_only_off_the_cpu_and_never_uses_a_reciprocal():
    x = np.arange(1, 2000, dtype=np.float32) * 41
    for platform in ("cuda", "cpu"):
        assert ("bitcast" in lowered(division.quotient, x, x, platform=platform)) == (platform == "cuda")
    np.testing.assert_array_equal(jax.jit(lambda x: division.quotient(x, np.float32(41)))(x), np.arange(1, 2000))


def test_a_scatter_for_a_gpu_writes_each_place_once():
    rows, columns, updates = rng.integers(-3, 3, 40), rng.integers(0, 2, 40), rng.normal(size=(40, 5)).astype("f")
    want = np.zeros((3, 2, 5), "f")
    for row, column, update in zip(rows, columns, updates, strict=True):
        want[row, column] = update
    scatter = functools.partial(index.last_updates, jax.numpy.zeros_like(want), (rows, columns))
    np.testing.assert_array_equal(scatter(updates), want)
    assert "maximum" in lowered(index.scatter_nd, want, np.stack([rows, columns], 1), updates, platform="cuda")
