"""LSTM and GRU layers with their usual activations, and without clipping or peepholes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import LATER, Absorbing, Call, Operand, is_float32, packing, with_constants
from graphrt.ir.schema import SIGNATURES
from graphrt.kernels.table import native_kernel
from graphrt.native import kernels


@native_kernel("lstm")
def lstm(*given: Operand, **attrs: Any) -> Absorbing | None:
    x, *weights, lengths, h, c, peepholes = (*given, *[None] * 9)[:9]
    if peepholes is not None or attrs["input_forget"] or attrs["quantized"] or not _is_usual("lstm", attrs):
        return None

    def bind(w: np.ndarray, r: np.ndarray, *biases: np.ndarray | None) -> Call:
        places = [attrs["gates"].index(gate) for gate in "iofc"]
        return kernels.Lstm(w.T, r.T, _total(biases), places, attrs["reverse"]).run

    return _layer(bind, x, weights, [lengths, h, c])


@native_kernel("gru")
def gru(*given: Operand, **attrs: Any) -> Absorbing | None:
    x, *weights, lengths, h = (*given, *[None] * 7)[:7]
    if not _is_usual("gru", attrs):
        return None

    def bind(w: np.ndarray, r: np.ndarray, w_bias: np.ndarray | None, r_bias: np.ndarray | None) -> Call:
        split, late = 2 * r.shape[1], None
        if r_bias is not None:  # The hidden gate's recurrent bias may lie behind the reset gate.
            r_bias, late = np.concatenate([r_bias[:split], np.zeros_like(r_bias[split:])]), r_bias[split:].copy()
        form = attrs["gates"] == "rzh", attrs["linear_before_reset"], attrs["reverse"]
        return kernels.Gru(w.T, r[:split].T, r[split:].T, _total([w_bias, r_bias]), late, *form).run

    return _layer(bind, x, weights, [lengths, h])


def _is_usual(kind: str, attrs: Mapping[str, Any]) -> bool:
    usual = SIGNATURES[kind].defaults["activations"]
    return attrs["clip"] is None and [item[0] for item in attrs["activations"]] == [item[0] for item in usual]


def _total(biases: Sequence[np.ndarray | None]) -> np.ndarray | None:
    given = [bias for bias in biases if bias is not None]
    if not all(map(is_float32, given)):
        raise ValueError("A bias is not float32.")
    return np.sum(given, 0) if given else None


def _layer(bind: Any, x: Operand, weights: Sequence[Operand], states: Sequence[Operand]) -> Absorbing | None:
    call = packing(lambda *arrays: with_constants(bind(*arrays), [LATER, *states]), x, weights)
    return None if call is None else Absorbing(call)
