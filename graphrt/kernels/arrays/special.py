"""The special functions of jax.lax, on NumPy. They take float32 or float64, and are as exact as that allows.

Those that models use at size, `erf` and `erf_inv` in float32, are polynomials. The rest go through `math`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

__all__ = ["digamma", "erf", "erf_inv", "lgamma"]

# A least-squares fit of atanh(erf(x)) / x in x * x, for x up to 4.5. Beyond, erf rounds to 1. Highest power first.
_ERF = (1.41896378e-07, -5.66906693e-06, 8.76400517e-05, -0.000619789892, -0.000191826775, 0.102769055, 1.12837927)
# B(2k) / 2k, for the asymptotic series of digamma.
_DIGAMMA = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)


def erf(x: np.ndarray) -> np.ndarray:
    if x.dtype != np.float32:
        return _each(math.erf, x)
    x = x.clip(-4.5, 4.5)
    return np.tanh(x * _polynomial(_ERF, x * x))


def erf_inv(x: np.ndarray) -> np.ndarray:
    if x.dtype != np.float32:
        return _each(_erf_inv, x)
    depth = np.sqrt(-np.log1p(-np.square(x, dtype=np.float64)))
    ratio = np.where(depth == np.inf, np.inf, _polynomial(_erf_inv_fit(), depth / 2 - 1))
    return (x * ratio).astype(np.float32)


def lgamma(x: np.ndarray) -> np.ndarray:
    return _each(_lgamma, x)


def digamma(x: np.ndarray) -> np.ndarray:
    """Reflected to the positive side, stepped up by 10, and summed as a series there. NaN at the poles."""
    given = x.astype(np.float64)
    y = np.where(given < 0, 1 - given, given)
    steps, y = sum(1 / (y + k) for k in range(10)), y + 10
    result = np.log(y) - 0.5 / y - _polynomial(_DIGAMMA, y**-2) * y**-2 - steps
    result = np.where(given < 0, result - np.pi / np.tan(np.pi * (given - np.rint(given))), result)
    return np.where((given <= 0) & (given == np.rint(given)), np.nan, result).astype(x.dtype)


def _each(function: Callable[[float], float], x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, x.flat), np.float64, x.size).reshape(x.shape).astype(x.dtype, copy=False)


def _polynomial(coefficients: Sequence[float], x: np.ndarray) -> np.ndarray:
    y = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        y += coefficient
        y *= x
    return y + coefficients[-1]


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _erf_inv(x: float) -> float:
    from statistics import NormalDist  # It takes as long to import as all the kernels that a model needs.

    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else math.nan
    y = math.copysign(NormalDist().inv_cdf((1 - abs(x)) / 2), x) / math.sqrt(2)
    if abs(x) < 0.5:  # 1 - x has lost the last digits of `x`. A step of Newton's method brings them back.
        y -= (math.erf(y) - x) * math.sqrt(math.pi) / 2 * math.exp(y * y)
    return y


@functools.cache
def _erf_inv_fit() -> list[float]:
    """erf_inv(x) / x as a polynomial in sqrt(-log(1 - x * x)) / 2 - 1, which for a float32 lies from -1 to 1."""

    def ratio(places: np.ndarray) -> Any:
        x = np.sqrt(-np.expm1(-np.square(2 * places + 2)))
        return _each(_erf_inv, x) / x

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(ratio, 22))[::-1].tolist()
