"""Fourier transforms, windows and mel filters."""

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.convert.onnx.types import dtype_of


@lowers("DFT")
def dft_17(node: Node, x: str, length: str | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> str:
    return dft(node, x, length, node.b.constant(axis), inverse=inverse, onesided=onesided)


@lowers("DFT", since=20)
def dft(
    node: Node, x: str, length: str | None = None, axis: str | None = None, *, inverse: int = 0, onesided: int = 0
) -> str:
    return node.b.op("dft", x, length, axis, inverse=bool(inverse), onesided=bool(onesided))


@lowers("STFT")
def stft(
    node: Node, x: str, step: str, window: str | None = None, length: str | None = None, *, onesided: int = 1
) -> str:
    node.untrainable(window)
    return node.b.op("stft", x, step, window, length, onesided=bool(onesided))


_COEFFICIENTS = {"HannWindow": (0.5, -0.5), "HammingWindow": (25 / 46, -21 / 46), "BlackmanWindow": (0.42, -0.5, 0.08)}


def _window(node: Node, size: str, coefficients: tuple[float, ...], periodic: int, dtype: int) -> str:
    return node.b.op("cosine_window", size, coefficients=coefficients, periodic=bool(periodic), dtype=dtype_of(dtype))


@lowers(*_COEFFICIENTS)
def window(node: Node, size: str, *, periodic: int = 1, output_datatype: int = 1) -> str:
    return _window(node, size, _COEFFICIENTS[node.op_type], periodic, output_datatype)


@lowers("HammingWindow", since=29)
def hamming_window(
    node: Node, size: str, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> str:
    return _window(node, size, (alpha, -beta), periodic, output_datatype)


@lowers("MelWeightMatrix")
def mel_weight_matrix(
    node: Node, bands: str, dft_length: str, sample_rate: str, low: str, high: str, *, output_datatype: int = 1
) -> str:
    return node.b.op("mel_filters", bands, dft_length, sample_rate, low, high, dtype=dtype_of(output_datatype))
