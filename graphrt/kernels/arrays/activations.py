"""The functions of jax.nn, on NumPy. They take float32 or float64."""

from typing import Any

import numpy as np

from graphrt.kernels.arrays.basics import sum

__all__ = [
    *("elu", "leaky_relu", "log_sigmoid", "logsumexp", "mish", "one_hot", "relu", "sigmoid", "silu", "soft_sign"),
    *("softmax", "softplus"),
]


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, x.dtype.type(0))


def leaky_relu(x: np.ndarray, negative_slope: float) -> np.ndarray:
    return np.where(x >= 0, x, x * negative_slope)


def elu(x: np.ndarray, alpha: float) -> np.ndarray:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def sigmoid(x: np.ndarray) -> np.ndarray:
    y = np.exp(-x)
    y += 1
    return 1 / y


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def log_sigmoid(x: np.ndarray) -> np.ndarray:
    return -softplus(-x)


def mish(x: np.ndarray) -> np.ndarray:
    return x * np.tanh(softplus(x))


def soft_sign(x: np.ndarray) -> np.ndarray:
    return x / (np.abs(x) + 1)


def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    y = np.exp(x - x.max(axis, keepdims=True))
    y /= sum(y, axis, keepdims=True)
    return y


def logsumexp(x: np.ndarray, axis: tuple[int, ...], *, keepdims: bool) -> np.ndarray:
    top = x.real.max(axis, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    y = np.log(sum(np.exp(x - top), axis, keepdims=True)) + top
    return y if keepdims else y.squeeze(axis)


def one_hot(indices: np.ndarray, count: int, *, dtype: Any, axis: int) -> np.ndarray:
    return np.moveaxis(indices[..., None] == np.arange(count), -1, axis).astype(dtype)
