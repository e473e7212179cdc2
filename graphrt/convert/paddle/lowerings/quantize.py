"""The simulated quantisation that PaddleSlim exports. A scale is the largest magnitude, and values stay floats."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import Vars, lowers
from graphrt.errors import GraphrtError

Bits = Literal[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
_FLOAT8_LIMITS = (448, 57344)


def _along(s: BlockBuilder, scale: Var, x: Var, axis: int) -> Var:
    """One scale, or one for each index of `axis`, shaped to broadcast against `x`."""
    return s.reshape(scale) if axis < 0 else s.reshape(scale, -1, [1] * (s.rank(x) - 1 - axis))


def _largest(s: BlockBuilder, x: Var, axis: int) -> Var:
    """The scales that `x` needs, as a vector."""
    others = [other for other in range(s.rank(x)) if other != axis]
    return s.reshape(s.op("stop_gradient", s.op("reduce_max", s.op("abs", x), others, empty_axes="none")), -1)


def _high(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _to_steps(
    s: BlockBuilder, x: Var, scale: Var, axis: int, high: int, round_type: int, low: int | None = None
) -> Var:
    """Round type 0 sends ties to even, and 1 away from zero. The gradient passes through, as in Paddle."""
    s.statistics.add(scale)
    low = -high if round_type else -high - 1 if low is None else low
    inverse = s.op("reciprocal", s.math("maximum", _along(s, scale, x, axis), 1e-30))
    exact = s.op("mul", s.math("mul", inverse, high), x)
    limits = s.op("finite_limit", scale, lowest=True), s.op("finite_limit", scale)
    finite = s.op("clip", exact, *limits)  # Passing the gradient through an infinity would give NaN.
    rounded = s.op("round", finite, ties="away" if round_type else "even")
    steps = s.straight_through(s.op("clip", rounded, s.like(low, x), s.like(high, x)), finite)
    if s.dtype(x) == "float32" and low >= -128 and high <= 127:
        s.codes[steps] = exact if (low, high) == (-128, 127) else None
    s.types[steps] = s.type(x)
    return steps


def _from_steps(s: BlockBuilder, steps: Var, scale: Var, axis: int, high: float) -> Var:
    """Numbers that are known to be int8 go through `dequantize`, where an int8 kernel can find them."""
    s.statistics.add(scale)
    if steps not in s.codes and s.dtype(steps) != "int8":
        scale = _along(s, scale, steps, axis)
        return s.math("div", s.op("mul", s.op("cast_like", steps, scale), scale), high)
    codes = s.op("quantize", s.codes[steps] or steps, np.float32(1), np.int8(0)) if steps in s.codes else steps
    step = s.math("div", s.reshape(scale) if axis < 0 else s.reshape(scale, -1), high)
    return s.op("dequantize", codes, step, axis=max(axis, 0))


def _linear(name: str) -> None:
    @lowers(name, f"{name}(X, Scale, ZeroPoint, InAccum, InState) -> Y")
    def linear(
        s: BlockBuilder,
        x: Var,
        scale: Var,
        zero_point: Var | None = None,
        accumulated: Var | None = None,
        state: Var | None = None,
        *,
        quant_axis: int = 0,
        bit_length: Bits = 8,
        qmin: int | None = None,
        qmax: int | None = None,
        round_type: Literal[0, 1] = 0,
        is_test: Literal[True] = True,
        only_observer: bool = False,
    ) -> Var:
        """Paddle stores a zero point, but does not use it."""
        s.statistics.update(filter(None, (scale, zero_point, accumulated, state)))
        if only_observer:
            return x
        high = _high(bit_length) if qmax is None else qmax
        if high in _FLOAT8_LIMITS:
            raise GraphrtError(f"Its attribute qmax={qmax} stands for 8-bit floats, which are not supported.")
        if name == "dequantize_linear":
            return _from_steps(s, x, scale, quant_axis, high)
        return _to_steps(s, x, scale, quant_axis, high, round_type, qmin)


_linear("quantize_linear")
_linear("dequantize_linear")


def _round_trip(s: BlockBuilder, x: Var, scale: Var, axis: int, bits: int, round_type: int) -> Var:
    return _from_steps(s, _to_steps(s, x, scale, axis, _high(bits), round_type), scale, axis, _high(bits))


@lowers("fake_quantize_dequantize_abs_max", "fake_quantize_dequantize_abs_max")
def round_trip_by_maximum(s: BlockBuilder, x: Var, *, bit_length: Bits = 8, round_type: Literal[0, 1] = 1) -> Var:
    return _round_trip(s, x, _largest(s, x, -1), -1, bit_length, round_type)


@lowers("fake_channel_wise_quantize_dequantize_abs_max", "fake_channel_wise_quantize_dequantize_abs_max")
def round_trip_by_channel(
    s: BlockBuilder, x: Var, *, bit_length: Bits = 8, round_type: Literal[0, 1] = 1, quant_axis: int = 0
) -> Var:
    return _round_trip(s, x, _largest(s, x, quant_axis), quant_axis, bit_length, round_type)


@lowers(
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max(X, InScale, InAccum, InState)",
)
def round_trip_by_average(
    s: BlockBuilder,
    x: Var,
    scale: Var,
    accumulated: Var | None = None,
    state: Var | None = None,
    *,
    bit_length: Bits = 8,
    round_type: Literal[0, 1] = 1,
    is_test: Literal[True] = True,
) -> Var:
    s.statistics.update(filter(None, (accumulated, state)))
    return _round_trip(s, x, scale, -1, bit_length, round_type)


@lowers("moving_average_abs_max_scale", "moving_average_abs_max_scale(X, InAccum, InState)")
def observe(s: BlockBuilder, x: Var, accumulated: Vars = (), state: Vars = ()) -> Var:
    s.statistics.update((*accumulated, *state))
    return x


@lowers("fake_quantize_abs_max", "fake_quantize_abs_max -> Out, OutScale")
def quantize_by_maximum(
    s: BlockBuilder, x: Var, *, bit_length: Bits = 8, round_type: Literal[0, 1] = 1
) -> tuple[Var, Var]:
    scale = _largest(s, x, -1)
    return _to_steps(s, x, scale, -1, _high(bit_length), round_type), scale


@lowers("fake_channel_wise_quantize_abs_max", "fake_channel_wise_quantize_abs_max(X, OutScale) -> Out, OutScale")
def quantize_by_channel(
    s: BlockBuilder,
    x: Var,
    stored: Var | None = None,
    *,
    bit_length: Bits = 8,
    round_type: Literal[0, 1] = 1,
    quant_axis: int = 0,
) -> tuple[Var, Var]:
    scale = stored or _largest(s, x, quant_axis)
    return _to_steps(s, x, scale, quant_axis, _high(bit_length), round_type), scale


@lowers(
    "fake_quantize_range_abs_max fake_quantize_moving_average_abs_max",
    "fake_quantize_range_abs_max(X, InScale, Iter)",
    "fake_quantize_moving_average_abs_max(X, InScale, InAccum, InState)",
)
def quantize_by_stored_scale(
    s: BlockBuilder,
    x: Var,
    scale: Var,
    history: Vars = (),
    state: Vars = (),
    *,
    bit_length: Bits = 8,
    round_type: Literal[0, 1] = 1,
    window_size: int = 0,
    is_test: Literal[True] = True,
) -> Var:
    """`history`, `state` and `window_size` are for learning the scale."""
    s.statistics.update((*history, *state))
    return _to_steps(s, x, scale, -1, _high(bit_length), round_type)


@lowers(
    "fake_dequantize_max_abs dequantize_abs_max", "fake_dequantize_max_abs(X, Scale)", "dequantize_abs_max(X, Scale)"
)
def dequantize(s: BlockBuilder, x: Var, scale: Var, *, max_range: float) -> Var:
    return _from_steps(s, x, scale, -1, max_range)


@lowers("fake_channel_wise_dequantize_max_abs", "fake_channel_wise_dequantize_max_abs(X, Scales)")
def dequantize_by_channel(
    s: BlockBuilder,
    x: Var,
    scales: Vars,
    *,
    quant_bits: Sequence[int] = (8,),
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
) -> Var:
    """With two scales, `x` is a product: the first has one for each of its channels, and the second is its input's."""
    s.statistics.update(scales)
    if max(quant_bits) > 32:
        raise GraphrtError(f"Its attribute quant_bits={list(quant_bits)} is not supported.")
    if len(scales) == 1:
        return _from_steps(s, x, scales[0], quant_axis, _high(quant_bits[0]))
    weights, inputs = scales
    both = s.op("mul", weights, s.reshape(inputs))
    return _from_steps(s, x, both, x_num_col_dims, _high(quant_bits[0]) * _high(quant_bits[1]))


@lowers("dequantize_log", "dequantize_log(X, Dict)")
def dequantize_by_table(s: BlockBuilder, x: Var, table: Var) -> Var:
    """The top bit of a code is its sign, and the others pick its magnitude."""
    s.statistics.add(table)
    magnitudes = s.op("gather", table, s.math("mod", s.cast(x, "int32"), 128))
    return s.op("where", s.math("less", x, 0), s.op("neg", magnitudes), magnitudes)
