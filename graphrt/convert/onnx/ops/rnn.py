"""RNN, GRU and LSTM. Ours run one direction. ONNX's have an axis for that, and an order of gates of their own."""

from collections.abc import Sequence
from typing import Any, Literal

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.registry import MICROSOFT, Lowering
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType
from graphrt.kernels.layers.rnn import Activations

_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
# The activations that take an alpha or a beta, with its default.
_ALPHAS = {"affine": 1.0, "leakyrelu": 0.01, "thresholdedrelu": 1.0, "scaledtanh": 1.0, "hardsigmoid": 0.2, "elu": 1.0}
_BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}
_GATES = {"rnn": "h", "gru": "zrh", "lstm": "iofc"}
_WITH_BETA = ("Affine", "ScaledTanh", "HardSigmoid")
_WITH_ALPHA = (*_WITH_BETA, "LeakyRelu", "ThresholdedRelu", "Elu")
_NAMES = {name.lower(): name for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", *_WITH_ALPHA)}


@lowers(*_USUAL)
def read_recurrent(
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


@writes(*_GATES)
def write_recurrent(
    g: Writer,
    x: Value,
    w: Value,
    r: Value,
    w_bias: Value | None = None,
    r_bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    kind: str,
    reverse: bool,
    activations: Activations,
    clip: float | None,
    gates: str = "h",
    linear_before_reset: bool = False,
    input_forget: bool = False,
    quantized: bool = False,
) -> Sequence[Value]:
    if (hidden := r.size(1)) is None:
        raise GraphrtError("It has an ONNX form only where the hidden size is fixed.")

    def ordered(rows: Value) -> Value:
        if gates == _GATES[kind]:
            return rows
        starts = [gates.index(gate) * hidden for gate in _GATES[kind]]
        return g.op("concat", *(rows.cut(0, start, start + hidden) for start in starts))

    zeros = x.like(0).expand(len(gates) * hidden)
    bias = (w_bias or r_bias) and g.op("concat", *(ordered(x.like(b)) if b else zeros for b in (w_bias, r_bias)))
    h, c = (state and x.like(state if state.has_rank(2) else state.reshape(-1, hidden)) for state in (h, c))
    lengths = lengths and lengths.flat().cast("int32")
    rest = [bias and bias.unsqueeze(0), lengths, *(item and item.unsqueeze(0) for item in (h, c, peepholes))]
    attrs = {
        "hidden_size": hidden,
        "direction": "reverse" if reverse else None,
        "clip": clip,
        **_functions(activations),
    }
    attrs |= {"linear_before_reset": int(linear_before_reset) or None, "input_forget": int(input_forget) or None}
    if quantized:
        y, *states = _quantized(x, w, r, rest, gates, attrs)
    else:
        matrices = (ordered(x.like(matrix)).unsqueeze(0) for matrix in (w, r))
        y, *states = g.nodes(kind.upper(), x, *matrices, *rest, outputs=2 + (kind == "lstm"), **attrs)
    states = [state.squeeze(0) for state in states]
    if lengths is not None:  # In onnxruntime an empty sequence ends in zeros, not in its initial state.
        started = (lengths > 0).unsqueeze(1)
        states = [started.choose(last, first or 0) for last, first in zip(states, (h, c), strict=False)]
    return y.squeeze(1), *states


def _functions(activations: Activations) -> dict[str, Any]:
    named = [(_NAMES[name], alpha, beta) for name, alpha, beta in activations]
    return {
        "activations": [name for name, _, _ in named],
        "activation_alpha": [float(alpha) for name, alpha, _ in named if name in _WITH_ALPHA] or None,
        "activation_beta": [float(beta) for name, _, beta in named if name in _WITH_BETA] or None,
    }


def _quantized(x: Value, w: Value, r: Value, rest: Sequence[Any], gates: str, attrs: dict[str, Any]) -> list[Value]:
    """onnxruntime's DynamicQuantizeLSTM again, from the ops that it was taken apart into."""

    def stored(matrix: Value) -> list[Value]:
        picked = matrix.made_by.get("gather")
        restored = picked and picked.operands[0].made_by.get("dequantize")
        if not (picked and restored and gates == "iofc" and MICROSOFT in x.g.domains):
            raise GraphrtError("With quantized=True it has an ONNX form only if it came from a DynamicQuantizeLSTM.")
        codes, *columns = (item.take(picked.operands[1].flat()) for item in restored.operands)
        return [codes.transpose(0, 2, 1), *(y.reshape(1) if y.size(1) == 1 else y.reshape(1, -1) for y in columns)]

    (w_codes, *w_scaling), (r_codes, *r_scaling) = stored(w), stored(r)
    state = TensorType((1, x.size(1), attrs["hidden_size"]), x.dtype)
    types = [TensorType((x.size(0), *state.shape), x.dtype), state, state]  # type: ignore[misc]
    operands = [x, w_codes, r_codes, *rest, *w_scaling, *r_scaling]
    return x.g.add("DynamicQuantizeLSTM", operands, types, {k: v for k, v in attrs.items() if v is not None}, MICROSOFT)


@lowers(_QUANTIZED_LSTM)
def read_quantized_lstm(node: Node, x: str, w: str, r: str, *inputs: str, **attrs: Any) -> tuple[str, ...]:
    """An LSTM's inputs with the weights transposed, and then a scale and a zero point for each of the two."""
    b = node.b
    *rest, w_scale, w_zero, r_scale, r_zero = inputs
    node.untrainable(w_scale, r_scale)

    def restored(codes: str, *parameters: str) -> str:
        columns = (b.op("reshape", value, [0, -1, 1]) for value in parameters)
        return b.op("dequantize", b.op("transpose", codes, perm=(0, 2, 1)), *columns)

    return Lowering(read_recurrent, 1)(
        node, [x, restored(w, w_scale, w_zero), restored(r, r_scale, r_zero), *rest], attrs
    )
