"""Fourier transforms, windows and mel filters. A signal's last dim is 1 if it is real, or 2: real and imaginary."""

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES
from graphrt.ir.facts import Fact, open_dims, with_dim
from graphrt.ir.lanes import apart
from graphrt.kernels.arrays import lax, xp
from graphrt.kernels.base import Array, DType, Static
from graphrt.kernels.operands import axis_of, widened
from graphrt.kernels.table import op


def _as_numbers(signal: Array) -> Array:
    if signal.ndim < 2 or signal.shape[-1] not in (1, 2):
        raise GraphrtError(f"A signal's last dim is 1 (real) or 2 (complex), but its shape is {signal.shape}.")
    parts = widened(signal)
    return parts[..., 0] if signal.shape[-1] == 1 else lax.complex(parts[..., 0], parts[..., 1])


def _forward(x: Array, length: int, axis: int, onesided: bool) -> Array:
    """In 64 bits where JAX allows them. In 32, rounding swamps the faint bins, which a logarithm brings out."""
    if onesided and xp.iscomplexobj(x):
        raise GraphrtError("A one-sided transform needs a real signal.")
    return (xp.fft.rfft if onesided else xp.fft.fft)(x.astype(complex if xp.iscomplexobj(x) else float), length, axis)


def _as_signal(x: Array, like: Array) -> Array:
    return xp.stack([x.real, x.imag] if xp.iscomplexobj(x) else [x], -1).astype(like.dtype)


def _dft_type(signal: Fact, length: Fact | None, axis: Fact | None, *, inverse: bool, onesided: bool) -> Fact:
    shape = signal.shape
    if length is not None or onesided:
        at = -2 if axis is None else axis.single
        shape = with_dim(shape, at, None) if type(at) is int else open_dims(shape)
    return Fact(signal.dtype, with_dim(shape, -1, 1 if inverse and onesided else 2))


@op(types=_dft_type, batch=lambda signal, length, axis: apart(signal, [*(axis.numbers if axis else [-2]), -1]))
def dft(
    signal: Array,
    length: Static | None = None,
    axis: Static | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Array:
    """Transform along `axis`, by default the last but one. The one-sided inverse gives a real signal."""
    x = _as_numbers(signal)
    dim = axis_of(axis_of(-2 if axis is None else int(axis.item()), signal.ndim), x.ndim)
    natural = 2 * (x.shape[dim] - 1) if inverse and onesided else x.shape[dim]
    size = natural if length is None else int(length.item())
    if inverse:
        return _as_signal((xp.fft.irfft if onesided else xp.fft.ifft)(x, size, dim), signal)
    return _as_signal(_forward(x, size, dim, onesided), signal)


def _stft_type(signal: Fact) -> Fact:
    if signal.shape is None:
        return Fact(signal.dtype)
    return Fact(signal.dtype, (*(signal.shape[:-2] or signal.shape[:1]), None, None, 2))


@op(types=_stft_type, batch=lambda signal: apart(signal, [-2, -1] if len(signal.shape) > 2 else [-1]))
def stft(
    signal: Array, step: Static, window: Array | None = None, length: Static | None = None, *, onesided: bool = True
) -> Array:
    """Transform each whole frame of a signal shaped [batch, time, 1 or 2], or [batch, time] if it is real."""
    x = _as_numbers(signal[..., None] if signal.ndim == 2 else signal)
    size = int(length.item()) if length is not None else x.shape[-1] if window is None else window.shape[0]
    if not 0 < size <= x.shape[-1] or step.item() < 1:
        raise GraphrtError(f"Frames of {size} samples, {step.item()} apart, do not fit a signal of {x.shape[-1]}.")
    frames = x[..., xp.arange(0, x.shape[-1] - size + 1, int(step.item()))[:, None] + xp.arange(size)]
    if window is not None:
        frames = frames * widened(window).astype(frames.dtype)
    return _as_signal(_forward(frames, size, -1, onesided), signal)


@op(folds=True, types=lambda size, *, dtype: Fact(dtype, (size.first_size,)))
def cosine_window(
    size: Static, *, coefficients: tuple[float, ...], periodic: bool = True, dtype: DType = "float32"
) -> np.ndarray:
    """The sum over k of coefficients[k] * cos(k * angle), where the angle goes once round the circle."""
    count = int(size.item())
    angles = 2 * np.pi * np.arange(count) / max(count if periodic else count - 1, 1)
    return (np.cos(np.outer(angles, range(len(coefficients)))) @ coefficients).astype(DTYPES[dtype])


def _mel_filters_type(bands: Fact, dft_length: Fact, *, dtype: str) -> Fact:
    length = dft_length.first_size
    return Fact(dtype, (length // 2 + 1 if type(length) is int else None, bands.first_size))


@op(folds=True, types=_mel_filters_type)
def mel_filters(
    bands: Static, dft_length: Static, sample_rate: Static, low: Static, high: Static, *, dtype: DType = "float32"
) -> np.ndarray:
    """Triangular filters between `low` and `high` hertz, shaped [dft_length // 2 + 1, bands]. Corners lie on bins."""
    count, length = int(bands.item()), int(dft_length.item())
    pitches = np.linspace(np.log1p(low.item() / 700), np.log1p(high.item() / 700), count + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(pitches) // sample_rate.item()
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    return np.where(bins == peak, 1, np.maximum(np.where(bins < peak, rising, falling), 0)).astype(DTYPES[dtype])
