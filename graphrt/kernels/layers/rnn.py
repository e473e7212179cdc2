"""Recurrent layers: one layer in one direction each, time-major.

`x` is [time, batch, input], `w` [gates * hidden, input], `r` [gates * hidden, hidden], each bias [gates * hidden] and
each state [batch, hidden]. Past a sample's entry in `lengths`, its output is zero and its state stays as it is.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact
from graphrt.ir.lanes import Lane
from graphrt.kernels.arrays import lax, nn, xp
from graphrt.kernels.base import Array
from graphrt.kernels.checks import require
from graphrt.kernels.operands import widened
from graphrt.kernels.quantized.quantize import dynamically_rounded
from graphrt.kernels.table import op

Activations: TypeAlias = tuple[tuple[str, float, float], ...]
"""A name from `ACTIVATIONS`, an alpha and a beta, for each of the cell's activation functions."""
_State: TypeAlias = tuple[Array, ...]

ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, alpha, beta: nn.relu(x),
    "tanh": lambda x, alpha, beta: xp.tanh(x),
    "sigmoid": lambda x, alpha, beta: nn.sigmoid(x),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "leakyrelu": lambda x, alpha, beta: nn.leaky_relu(x, alpha),
    "thresholdedrelu": lambda x, alpha, beta: xp.where(x > alpha, x, 0),
    "scaledtanh": lambda x, alpha, beta: alpha * xp.tanh(beta * x),
    "hardsigmoid": lambda x, alpha, beta: xp.clip(alpha * x + beta, 0, 1),
    "elu": lambda x, alpha, beta: nn.elu(x, alpha),
    "softsign": lambda x, alpha, beta: nn.soft_sign(x),
    "softplus": lambda x, alpha, beta: nn.softplus(x),
}
_SIGMOID, _TANH = ("sigmoid", 0.0, 0.0), ("tanh", 0.0, 0.0)


def _recurrent_type(x: Fact, w: Fact, r: Fact) -> list[Fact]:
    state = Fact(x.dtype, (x.dim(1), r.dim(1)))
    return [Fact(x.dtype, (x.dim(0), *state.shape)), state, state]


def _recurrent_lanes(*operands: Fact | None, quantized: bool = False) -> list[Lane]:
    is_plain = all(x is None or len(x.shape) == rank for x, rank in zip(operands[5:], (1, 2, 2), strict=False))
    return [Lane({0: 1, 5: 0, 6: 0, 7: 0}, (1, 0, 0))] if is_plain and not quantized else []


@op(types=_recurrent_type, batch=_recurrent_lanes)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    w_bias: Array | None = None,
    r_bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    reverse: bool = False,
    activations: Activations = (_TANH,),
    clip: float | None = None,
) -> tuple[Array, ...]:
    """A plain recurrent layer. Gives every step's output, and the last state."""
    (activate,) = _functions(activations, 1)
    recurrent = widened(r).T

    def cell(projected: Array, h: Array) -> _State:
        return (activate(_clipped(projected + h @ recurrent, clip)),)

    return _unroll(cell, x, _project(x, lengths, w, w_bias, r_bias), [h], r.shape[1], lengths, reverse)


@op(types=_recurrent_type, batch=_recurrent_lanes)
def gru(
    x: Array,
    w: Array,
    r: Array,
    w_bias: Array | None = None,
    r_bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    reverse: bool = False,
    gates: Literal["zrh", "rzh"] = "zrh",
    linear_before_reset: bool = False,
    activations: Activations = (_SIGMOID, _TANH),
    clip: float | None = None,
) -> tuple[Array, ...]:
    """A layer with update (z), reset (r) and hidden (h) gates. Gives the outputs and the last state."""
    gate, activate = _functions(activations, 2)
    recurrent, split = widened(r).T, 2 * r.shape[1]
    bias = xp.zeros(r.shape[0], recurrent.dtype) if r_bias is None else widened(r_bias)

    def cell(projected: Array, h: Array) -> _State:
        mixed = h @ recurrent + bias if linear_before_reset else h @ recurrent[:, :split] + bias[:split]
        opened = xp.split(gate(_clipped(projected[:, :split] + mixed[:, :split], clip)), 2, axis=1)
        update, reset = opened if gates == "zrh" else opened[::-1]
        kept = reset * mixed[:, split:] if linear_before_reset else (reset * h) @ recurrent[:, split:] + bias[split:]
        return ((1 - update) * activate(_clipped(projected[:, split:] + kept, clip)) + update * h,)

    return _unroll(cell, x, _project(x, lengths, w, w_bias), [h], r.shape[1], lengths, reverse)


@op(types=_recurrent_type, batch=_recurrent_lanes)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    w_bias: Array | None = None,
    r_bias: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    *,
    reverse: bool = False,
    gates: Literal["iofc", "ifco"] = "iofc",
    input_forget: bool = False,
    quantized: bool = False,
    activations: Activations = (_SIGMOID, _TANH, _TANH),
    clip: float | None = None,
) -> tuple[Array, ...]:
    """A long short-term memory layer. Gives the outputs, the last `h` and the last `c`.

    `gates` orders the input, output, forget and cell gates in the weights. `peepholes` is always in the order i, o, f.
    If `quantized`, `x` and each step's `h` go through `dynamic_quantize` and back before they are multiplied.
    """
    gate, activate, squash = _functions(activations, 3)

    def operand(values: Array) -> Array:
        return dynamically_rounded(values) if quantized else values

    recurrent = widened(r).T
    peeps = {} if peepholes is None else dict(zip("iof", xp.split(widened(peepholes), 3), strict=True))

    def cell(projected: Array, h: Array, c: Array) -> _State:
        parts = dict(zip(gates, xp.split(projected + operand(h) @ recurrent, 4, axis=1), strict=True))

        def opened(name: str, c: Array) -> Array:
            return gate(_clipped(parts[name] + peeps[name] * c if peeps else parts[name], clip))

        admit = opened("i", c)
        c = (1 - admit if input_forget else opened("f", c)) * c + admit * activate(_clipped(parts["c"], clip))
        return opened("o", c) * squash(c), c

    return _unroll(cell, x, _project(operand(x), lengths, w, w_bias, r_bias), [h, c], r.shape[1], lengths, reverse)


def _functions(activations: Activations, count: int) -> list[Callable[[Array], Array]]:
    names = [name for name, _, _ in activations]
    if len(names) != count or not ACTIVATIONS.keys() >= set(names):
        raise GraphrtError(f"This cell needs {count} activation(s) out of {', '.join(ACTIVATIONS)}, but got {names}.")

    def bind(name: str, alpha: float, beta: float) -> Callable[[Array], Array]:
        return lambda x: ACTIVATIONS[name](x, alpha, beta)

    return [bind(*activation) for activation in activations]


def _clipped(x: Array, clip: float | None) -> Array:
    return x if clip is None else xp.clip(x, -clip, clip)


def _project(x: Array, lengths: Array | None, w: Array, *biases: Array | None) -> Array:
    """The inputs' share of the gates, for all steps in one product."""
    if lengths is not None:  # Padding may hold anything, and a NaN there would reach the weights' gradient.
        x = xp.where(_active(len(x), lengths), x, 0)
    return sum((widened(bias) for bias in biases if bias is not None), widened(x) @ widened(w).T)


def _active(steps: int, lengths: Array) -> Array:
    return xp.arange(steps)[:, None, None] < lengths.reshape(-1, 1)


def _unroll(
    cell: Callable[..., _State],
    x: Array,
    projected: Array,
    initial: list[Array | None],
    hidden: int,
    lengths: Array | None,
    reverse: bool,
) -> tuple[Array, ...]:
    steps, batch, _ = projected.shape
    zeros = xp.zeros((batch, hidden), projected.dtype)
    start = tuple(zeros if state is None else widened(state).reshape(zeros.shape) for state in initial)
    active = None
    if lengths is not None:
        require((lengths >= 0) & (lengths <= steps), f"A sequence length is outside 0 to {steps}.")
        active = _active(steps, lengths)

    def step(state: _State, inputs: tuple[Array, Array | None]) -> tuple[_State, Array]:
        row, live = inputs
        new = cell(row, *state)
        if live is None:
            return new, new[0]
        return tuple(xp.where(live, a, b) for a, b in zip(new, state, strict=True)), xp.where(live, new[0], 0)

    last, outputs = lax.scan(step, start, (projected, active), reverse=reverse)
    return tuple(value.astype(x.dtype) for value in (outputs, *last))
