"""Every fast form of convolution, and each of its derivatives, against XLA's own convolution."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graphrt.kernels.cpu import compiler_options, conv
from graphrt.kernels.cpu.derivatives import convolve
from graphrt.kernels.layers.window import place_window

# name: (shape of x, kernel, output channels, groups, window attributes)
CASES = {
    "pointwise": ((2, 5, 6, 12), (1, 1), 9, 1, {}),
    "pointwise, strided and padded": ((2, 7, 6, 12), (1, 1), 9, 1, {"strides": (2, 3), "pads": (1, 0, 2, 1)}),
    "first layer": ((2, 9, 12, 3), (3, 3), 8, 1, {"strides": (2, 2), "pads": (1, 1, 1, 1)}),
    "depthwise": ((2, 7, 9, 10), (3, 3), 10, 10, {"strides": (2, 1), "pads": (1, 0, 2, 1)}),
    "depthwise, dilated, multiplier 2": ((1, 8, 9, 4), (2, 3), 8, 4, {"dilations": (2, 3), "pads": (3, 0, 0, 4)}),
    "depthwise, large kernel": ((1, 12, 11, 3), (9, 9), 3, 3, {"strides": (2, 1), "pads": (4, 4, 4, 4)}),
    "winograd, partial tiles": ((3, 10, 13, 16), (3, 3), 20, 1, {"pads": (1, 2, 0, 1)}),
    "patches": ((2, 9, 8, 7), (3, 2), 5, 1, {"strides": (2, 3), "pads": (0, 1, 1, 3)}),
    "patches, stride beyond the kernel": ((1, 11, 9, 12), (2, 2), 5, 1, {"strides": (3, 4)}),
    "patches, dilated and strided": ((2, 9, 11, 7), (3, 3), 5, 1, {"strides": (2, 1), "dilations": (2, 2)}),
    "grouped": ((2, 6, 7, 6), (3, 3), 9, 3, {"strides": (1, 2), "pads": (1, 1, 1, 1)}),
    "grouped pointwise": ((2, 4, 5, 8), (1, 1), 6, 2, {"strides": (2, 2)}),
    "one spatial dim": ((2, 23, 9), (5,), 6, 1, {"strides": (3,), "pads": (2, 4)}),
    "three spatial dims": ((1, 5, 4, 6, 5), (2, 3, 2), 4, 1, {"strides": (2, 1, 2), "pads": (1, 1, 0, 0, 1, 1)}),
}


def operands(name):
    shape, kernel, outputs, groups, attrs = CASES[name]
    window, rng = place_window(shape[1:-1], kernel, **attrs), np.random.default_rng(0)
    shapes = shape, (*kernel, shape[-1] // groups, outputs), (shape[0], *window.output, outputs)
    return [rng.standard_normal(item, np.float32) for item in shapes], window, groups


def check(name, derive):
    arrays, window, groups = operands(name)

    def run(function, options):
        def derived(*arrays):
            return derive(lambda x, w: function(x, w, window, groups), *arrays)

        return jax.tree.leaves(jax.jit(derived, compiler_options=options)(*arrays))

    for found, expected in zip(
        run(partial(convolve, inner=True), compiler_options()), run(conv.general, {}), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def value_and_gradients(function, x, w, cotangent):
    y, pull_back = jax.vjp(function, x, w)
    return y, pull_back(cotangent)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(name):
    check(name, value_and_gradients)


@pytest.mark.parametrize("name", ["winograd, partial tiles", "patches", "grouped"])
def test_in_bands_of_rows(name, monkeypatch):
    monkeypatch.setattr(conv, "_PIECE", 700 if name != "winograd, partial tiles" else 6000)
    jax.clear_caches()
    check(name, value_and_gradients)
    jax.clear_caches()


def test_forward_mode_over_reverse_mode():
    def hessian_vector_product(function, x, w, _):
        return jax.jvp(jax.grad(lambda x, w: jnp.sum(function(x, w) ** 2), (0, 1)), (x, w), (x[::-1], w[::-1]))

    check("depthwise", hessian_vector_product)


def test_vmap_over_either_operand():
    def mapped(function, x, w, _):
        xs, ws = jnp.stack([x, 2 * x + 1], 2), jnp.stack([w, w[::-1]])
        return [jax.vmap(function, axes)(*args) for axes, args in [((2, None), (xs, w)), ((2, 0), (xs, ws))]]

    check("patches", mapped)


def test_works_outside_jit():
    (x, w, _), window, groups = operands("pointwise")
    np.testing.assert_allclose(convolve(x, w, window, groups), x @ w[0, 0], atol=1e-5)
