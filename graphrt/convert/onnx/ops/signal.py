"""Fourier transforms, windows and mel filters."""

import math
from collections.abc import Sequence

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.types import code_of, dtype_of
from graphrt.ir import TensorType

_COEFFICIENTS = {"HannWindow": (0.5, -0.5), "HammingWindow": (25 / 46, -21 / 46), "BlackmanWindow": (0.42, -0.5, 0.08)}


@lowers("DFT")
def read_dft_17(
    node: Node, x: str, length: str | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> str:
    return read_dft(node, x, length, node.b.constant(axis), inverse=inverse, onesided=onesided)


@lowers("DFT", since=20)
def read_dft(
    node: Node, x: str, length: str | None = None, axis: str | None = None, *, inverse: int = 0, onesided: int = 0
) -> str:
    return node.b.op("dft", x, length, axis, inverse=bool(inverse), onesided=bool(onesided))


@writes("dft")
def write_dft(
    g: Writer, signal: Value, length: Value | None = None, axis: Value | None = None, *, inverse: bool, onesided: bool
) -> Value:
    axis = g.constant(-2) if axis is None else axis.scalar().cast("int64")
    axis = axis if axis.data is None else g.constant(signal.axis(axis.data.item()))
    length = length and length.scalar().cast("int64")
    y = g.node("DFT", signal, length, axis=axis, inverse=int(inverse), onesided=int(onesided))
    y.refine(TensorType((None,) * signal.rank))
    return y


@lowers("STFT")
def read_stft(
    node: Node, x: str, step: str, window: str | None = None, length: str | None = None, *, onesided: int = 1
) -> str:
    node.untrainable(window)
    return node.b.op("stft", x, step, window, length, onesided=bool(onesided))


@writes("stft")
def write_stft(
    g: Writer, signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: bool
) -> Value:
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    length = length or (window.dim(0) if window else signal.dim(1))
    step, length = (x.scalar().cast("int64") for x in (step, length))
    y = g.node("STFT", signal, step, window and signal.like(window), length, onesided=int(onesided))
    y.refine(TensorType((None, None, None, 2)))
    return y


@lowers(*_COEFFICIENTS)
def read_window(node: Node, size: str, *, periodic: int = 1, output_datatype: int = 1) -> str:
    return _window(node, size, _COEFFICIENTS[node.op_type], periodic, output_datatype)


def _window(node: Node, size: str, coefficients: tuple[float, ...], periodic: int, dtype: int) -> str:
    return node.b.op("cosine_window", size, coefficients=coefficients, periodic=bool(periodic), dtype=dtype_of(dtype))


@lowers("HammingWindow", since=29)
def read_hamming_window(
    node: Node, size: str, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> str:
    return _window(node, size, (alpha, -beta), periodic, output_datatype)


@lowers("MelWeightMatrix")
def read_mel_weight_matrix(
    node: Node, bands: str, dft_length: str, sample_rate: str, low: str, high: str, *, output_datatype: int = 1
) -> str:
    return node.b.op("mel_filters", bands, dft_length, sample_rate, low, high, dtype=dtype_of(output_datatype))


@writes("mel_filters")
def write_mel_filters(
    g: Writer, bands: Value, dft_length: Value, sample_rate: Value, low: Value, high: Value, *, dtype: str
) -> Value:
    counts = (x.scalar().cast("int64") for x in (bands, dft_length, sample_rate))
    edges = (x.scalar().cast("float32") for x in (low, high))
    y = g.node("MelWeightMatrix", *counts, *edges, output_datatype=code_of(dtype))
    y.refine(TensorType((None, None)))
    return y


@writes("cosine_window")
def write_cosine_window(g: Writer, size: Value, *, coefficients: Sequence[float], periodic: bool, dtype: str) -> Value:
    count = size.scalar().cast("float64")
    angles = g.count(size).cast("float64") * (2 * math.pi) / (count if periodic else count - 1).apply("maximum", 1)
    cosines = (angles.unsqueeze(1) * range(len(coefficients)) + math.pi / 2).apply(
        "sin"
    )  # Runtimes have it in float64.
    return (cosines @ cosines.like(coefficients)).cast(dtype)
