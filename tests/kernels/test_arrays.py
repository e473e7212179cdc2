"""The NumPy forms of the array functions. test_sweep.py checks the ops that are built from them."""

import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from graphrt.ir.schema import SIGNATURES
from graphrt.kernels.arrays import lax, on_numpy, rng, windows, xp
from graphrt.kernels.layers.conv import conv
from graphrt.kernels.table import KERNELS, Key
from tests.kernels.gradient_rows import ROWS, fixed
from tests.kernels.sweep.rows import normal, ort
from tests.programs import assert_same


def operand(value, dtype):
    if isinstance(value, tuple) and not isinstance(value, fixed):
        return [operand(item, dtype) for item in value]
    x = np.asarray(value.value if isinstance(value, fixed) else value)
    return None if value is None else x.astype(dtype) if x.dtype == float else x


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_results_have_the_dtypes_that_jax_gives(dtype):
    for kind, operands, attrs, _ in ROWS:
        signature, args = SIGNATURES[kind], [operand(value, dtype) for value in operands]
        if signature.context or kind == "complex":
            continue

        def call(place, kind=kind, signature=signature, args=args, attrs=attrs):
            roles = signature.roles(len(args))
            placed = [jax.tree.map(place, x) if role == "array" else x for x, role in zip(args, roles, strict=True)]
            return jax.tree.leaves(KERNELS[kind][Key()](placed, signature.defaults | attrs))

        with jax.enable_x64(True):
            want = jax.eval_shape(lambda: call(jnp.asarray))
        with on_numpy():
            got = call(np.asarray)
        assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want], kind


def test_erf_is_within_three_units_of_float32():
    x = np.concatenate(
        [np.linspace(-6, 6, 20001), np.geomspace(1e-30, 1e30, 601), [np.inf, -np.inf, np.nan]], dtype="f"
    )
    with on_numpy():
        got = lax.erf(x)
    np.testing.assert_allclose(got, [math.erf(value) for value in x.tolist()], rtol=3 * 2**-23)
    assert np.nanmax(abs(got)) == 1 and (got[x > 4.5] == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_inv_undoes_erf(dtype):
    eps = np.finfo(dtype).eps
    x = np.concatenate([np.geomspace(1e-30, 0.5, 500), 1 - np.geomspace(eps / 2, 0.5, 500)]).astype(dtype)
    with on_numpy():
        y, ends = -lax.erf_inv(-x), lax.erf_inv(np.array([-1, 0, 1, 2, np.nan], dtype))
    for given, got in zip(x.tolist(), y.tolist(), strict=True):
        miss = math.erf(got) - given if given < 0.5 else (1 - given) - math.erfc(got)
        assert abs(miss) * math.sqrt(math.pi) / 2 * math.exp(got**2) <= 4 * eps * got
    assert_same(ends, np.array([-np.inf, 0, np.inf, np.nan, np.nan], dtype))


def test_the_gamma_functions_at_known_points_and_poles():
    half = -np.euler_gamma - 2 * math.log(2)
    with on_numpy():
        digamma = lax.digamma(np.array([1, 0.5, -0.5, 0.25, 101, 0, -3]))
        lgamma = lax.lgamma(np.array([0.5, 11, 0, -3, 1e308, np.nan]))
    harmonic = math.fsum(1 / k for k in range(1, 101))
    want = [
        -np.euler_gamma,
        half,
        half + 2,
        half - math.pi / 2 - math.log(2),
        harmonic - np.euler_gamma,
        np.nan,
        np.nan,
    ]
    np.testing.assert_allclose(digamma, want, rtol=1e-15, atol=1e-15)
    np.testing.assert_allclose(
        lgamma, [math.log(math.pi) / 2, math.log(3628800), np.inf, np.inf, np.inf, np.nan], 1e-15
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_a_key_draws_the_bits_that_it_draws_in_jax(dtype):
    def draw():
        return rng.uniform(rng.fold_in(rng.key(12345), np.uint32(2**32 - 5)), (3, 7), dtype, 0, 1)

    with jax.enable_x64(True):
        want = draw()
    with on_numpy():
        assert_same(draw(), want)


@pytest.mark.parametrize(("groups", "limit"), [(1, 100), (6, 100), (6, 9000)])
def test_a_convolution_may_be_cut_into_pieces(groups, limit, monkeypatch):
    monkeypatch.setattr(windows, "_PATCH_ELEMENTS", limit)
    x, w = normal(2, 6, 13, 19 if limit > 100 else 70), normal(12, 6 // groups, 3, 3)
    with on_numpy():
        got = conv(x, w, groups=groups, pads=(1, 1, 1, 1))
    np.testing.assert_allclose(got, ort("Conv", x, w, group=groups, pads=(1, 1, 1, 1)), atol=2e-5)


def test_a_singular_matrix_spares_the_rest_of_its_batch():
    with on_numpy():
        got = xp.linalg.inv(np.float32([[[2, 0], [0, 4]], [[1, 1], [1, 1]]]))
    assert got[0].tolist() == [[0.5, 0], [0, 0.25]] and not np.isfinite(got[1]).any()


def test_a_long_sum_across_memory_does_not_drift():
    x = np.full((1, 500, 500, 3), 0.1, np.float32)
    with on_numpy():
        np.testing.assert_allclose(xp.mean(x, (1, 2)), 0.1, rtol=1e-6)
        np.testing.assert_allclose(xp.sum(x.reshape(-1, 3).T, -1), 25000, rtol=1e-6)
