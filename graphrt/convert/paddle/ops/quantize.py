"""The simulated quantisation that PaddleSlim exports. A scale is the largest magnitude, and values stay floats."""

from typing import Literal

from graphrt.convert.paddle.registry import Vars, lowers
from graphrt.convert.paddle.scope import Scope, Var

Bits = Literal[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]


def _along(s: Scope, scale: Var, x: Var, axis: int) -> Var:
    """One scale, or one for each index of `axis`, shaped to broadcast against `x`."""
    s.statistics.add(scale)
    return s.reshape(scale) if axis < 0 else s.reshape(scale, -1, [1] * (s.rank(x) - 1 - axis))


def _to_steps(s: Scope, x: Var, scale: Var, low: int, high: int, round_type: int) -> Var:
    """Round type 0 sends ties to even, and 1 away from zero. The gradient passes through, as in Paddle."""
    exact = s.op("mul", s.math("div", high, s.math("maximum", scale, 1e-30)), x)
    rounded = s.op("round", exact, ties="away" if round_type else "even")
    steps = s.op("clip", rounded, s.like(-high if round_type else low, x), s.like(high, x))
    return s.op("add", s.op("stop_gradient", steps), s.op("sub", exact, s.op("stop_gradient", exact)))


def _from_steps(s: Scope, steps: Var, scale: Var, high: float) -> Var:
    return s.math("div", s.op("mul", s.op("cast_like", steps, scale), scale), high)


def _linear(name: str) -> None:
    @lowers(name, f"{name}(X, Scale, ZeroPoint, InAccum, InState) -> Y")
    def linear(
        s: Scope,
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
        high = 2 ** (bit_length - 1) - 1 if qmax is None else qmax
        if name == "dequantize_linear":
            return _from_steps(s, x, _along(s, scale, x, quant_axis), high)
        return _to_steps(s, x, _along(s, scale, x, quant_axis), -high - 1 if qmin is None else qmin, high, round_type)


_linear("quantize_linear")
_linear("dequantize_linear")


def _round_trip(s: Scope, x: Var, scale: Var, bit_length: int, round_type: int) -> Var:
    high = 2 ** (bit_length - 1) - 1
    return _from_steps(s, _to_steps(s, x, scale, -high - 1, high, round_type), scale, high)


@lowers("fake_quantize_dequantize_abs_max", "fake_quantize_dequantize_abs_max")
def round_trip_by_maximum(s: Scope, x: Var, *, bit_length: Bits = 8, round_type: Literal[0, 1] = 1) -> Var:
    return _round_trip(s, x, s.op("stop_gradient", s.op("reduce_max", s.op("abs", x))), bit_length, round_type)


@lowers("fake_channel_wise_quantize_dequantize_abs_max", "fake_channel_wise_quantize_dequantize_abs_max")
def round_trip_by_channel(
    s: Scope, x: Var, *, bit_length: Bits = 8, round_type: Literal[0, 1] = 1, quant_axis: int = 0
) -> Var:
    others = [axis for axis in range(s.rank(x)) if axis != quant_axis]
    scale = s.op("reduce_max", s.op("abs", x), others, keepdims=True, empty_axes="none")
    return _round_trip(s, x, s.op("stop_gradient", scale), bit_length, round_type)


@lowers(
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max(X, InScale, InAccum, InState)",
)
def round_trip_by_average(
    s: Scope,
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
    return _round_trip(s, x, _along(s, scale, x, -1), bit_length, round_type)


@lowers("moving_average_abs_max_scale", "moving_average_abs_max_scale(X, InAccum, InState)")
def observe(s: Scope, x: Var, accumulated: Vars = (), state: Vars = ()) -> Var:
    s.statistics.update((*accumulated, *state))
    return x
