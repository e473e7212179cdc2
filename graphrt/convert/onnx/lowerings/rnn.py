"""RNN, GRU and LSTM: one of our ops for each direction."""

from collections.abc import Sequence
from typing import Any, Literal

from graphrt.convert.onnx.registry import Lowering, Node, lowers
from graphrt.errors import GraphrtError
from graphrt.kernels.layers.rnn import Activations

_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
# The activations that take an alpha or a beta, with its default.
_ALPHAS = {"affine": 1.0, "leakyrelu": 0.01, "thresholdedrelu": 1.0, "scaledtanh": 1.0, "hardsigmoid": 0.2, "elu": 1.0}
_BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}


@lowers(*_USUAL)
def recurrent(
    node: Node,
    x: str,
    w: str,
    r: str,
    bias: str | None = None,
    lengths: str | None = None,
    h: str | None = None,
    c: str | None = None,
    peepholes: str | None = None,
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[str, ...]:
    b = node.b
    node.untrainable(h, c)
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    quantized = node.op_type == _QUANTIZED_LSTM
    kind = "LSTM" if quantized else node.op_type
    count = len(_USUAL[kind])
    functions = _activations(activations or _USUAL[kind] * len(directions), activation_alpha, activation_beta)
    if len(functions) < count * len(directions):
        raise GraphrtError(f"It lists {len(functions)} activation(s), and needs {count} for each direction.")
    if layout:
        x = b.op("transpose", x, perm=(1, 0, 2))

    def part(value: str | None, index: int, axis: int = 0) -> str | None:
        return value and b.op("gather", value, index, axis=axis)

    results = []
    for index, reverse in enumerate(directions):
        biases = b.ops("split", part(bias, index), count=2, outputs=2) if bias else (None, None)
        operands = [x, part(w, index), part(r, index), *biases, lengths, part(h, index, layout)]
        attrs: dict[str, Any] = {"activations": functions[index * count : (index + 1) * count], "clip": clip}
        if kind == "GRU":
            attrs["linear_before_reset"] = bool(linear_before_reset)
        if kind == "LSTM":
            operands += [part(c, index, layout), part(peepholes, index)]
            attrs |= {"input_forget": bool(input_forget), "quantized": quantized}
        outputs = 3 if kind == "LSTM" else 2
        results.append(b.ops(kind.lower(), *operands, outputs=outputs, reverse=reverse, **attrs))
    steps, *states = zip(*results, strict=True)
    if lengths and (h or c):  # In onnxruntime, an empty sequence ends in zeros, not in its initial state.
        started = b.op("unsqueeze", b.op("cast", lengths, dtype="bool"), [1])
        states = [tuple(b.op("where", started, last, b.scalar(0, last)) for last in state) for state in states]
    y = b.op("stack", *steps, axis=1)
    y = b.op("transpose", y, perm=(2, 0, 1, 3)) if layout else y
    return y, *(b.op("stack", *state, axis=layout) for state in states)


@lowers(_QUANTIZED_LSTM)
def quantized_lstm(node: Node, x: str, w: str, r: str, *inputs: str, **attrs: Any) -> tuple[str, ...]:
    """An LSTM's inputs with the weights transposed, and then a scale and a zero point for each of the two."""
    b = node.b
    *rest, w_scale, w_zero, r_scale, r_zero = inputs
    node.untrainable(w_scale, r_scale)

    def restored(codes: str, *parameters: str) -> str:
        columns = (b.op("reshape", value, [0, -1, 1]) for value in parameters)
        return b.op("dequantize", b.op("transpose", codes, perm=(0, 2, 1)), *columns)

    return Lowering(recurrent, 1)(node, [x, restored(w, w_scale, w_zero), restored(r, r_scale, r_zero), *rest], attrs)


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Activations:
    """Pair each activation with its parameters. Only those that take an alpha or a beta use one up."""
    next_alpha, next_beta = iter(alphas), iter(betas)
    return tuple(
        (
            name,
            next(next_alpha, _ALPHAS[name]) if name in _ALPHAS else 0.0,
            next(next_beta, _BETAS[name]) if name in _BETAS else 0.0,
        )
        for name in map(str.lower, names)
    )
