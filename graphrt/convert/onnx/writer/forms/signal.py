"""Fourier transforms, windows, and random numbers."""

import math
from collections.abc import Sequence

from graphrt.convert.onnx.types import code_of
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.ir import TensorType


@writes("dft")
def dft(
    g: Graph, signal: Value, length: Value | None = None, axis: Value | None = None, *, inverse: bool, onesided: bool
) -> Value:
    axis = g.constant(-2) if axis is None else axis.scalar().cast("int64")
    axis = axis if axis.data is None else g.constant(signal.axis(axis.data.item()))
    length = length and length.scalar().cast("int64")
    y = g.node("DFT", signal, length, axis=axis, inverse=int(inverse), onesided=int(onesided))
    y.refine(TensorType((None,) * signal.rank))
    return y


@writes("stft")
def stft(
    g: Graph, signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: bool
) -> Value:
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    length = length or (window.dim(0) if window else signal.dim(1))
    step, length = (x.scalar().cast("int64") for x in (step, length))
    y = g.node("STFT", signal, step, window and signal.like(window), length, onesided=int(onesided))
    y.refine(TensorType((None, None, None, 2)))
    return y


@writes("cosine_window")
def cosine_window(g: Graph, size: Value, *, coefficients: Sequence[float], periodic: bool, dtype: str) -> Value:
    count = size.scalar().cast("float64")
    angles = g.count(size).cast("float64") * (2 * math.pi) / (count if periodic else count - 1).apply("maximum", 1)
    cosines = (angles.unsqueeze(1) * range(len(coefficients)) + math.pi / 2).apply(
        "sin"
    )  # Runtimes have it in float64.
    return (cosines @ cosines.like(coefficients)).cast(dtype)


@writes("mel_filters")
def mel_filters(
    g: Graph, bands: Value, dft_length: Value, sample_rate: Value, low: Value, high: Value, *, dtype: str
) -> Value:
    counts = (x.scalar().cast("int64") for x in (bands, dft_length, sample_rate))
    edges = (x.scalar().cast("float32") for x in (low, high))
    y = g.node("MelWeightMatrix", *counts, *edges, output_datatype=code_of(dtype))
    y.refine(TensorType((None, None)))
    return y


def _seed(seed: int | None) -> float | None:
    """ONNX's seed is a float32."""
    return None if seed is None else float(seed % 2**24)


@writes("random_uniform", "random_normal")
def random(g: Graph, shape: Value, *, kind: str, dtype: str, seed: int | None, **attrs: float) -> Value:
    like = g.constant(0, "float64" if dtype == "float64" else "float32").expand(shape)
    op_type = {"random_uniform": "RandomUniformLike", "random_normal": "RandomNormalLike"}[kind]
    return g.node(op_type, like, dtype=code_of(like.dtype), seed=_seed(seed), **attrs).cast(dtype)


@writes("random_categorical")
def random_categorical(g: Graph, logits: Value, *, count: int, dtype: str, seed: int | None) -> Value:
    rows = g.op("as_matrix", logits.cast("float32"), axis=-1)
    drawn = g.node("Multinomial", rows, sample_size=count, dtype=code_of("int64"), seed=_seed(seed))
    return drawn.reshape(logits.dims(0, -1), count).cast(dtype)
