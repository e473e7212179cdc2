"""Recurrent layers. ONNX's have an axis for the direction, and an order of gates of their own."""

from collections.abc import Sequence
from typing import Any

from graphrt.convert.onnx.writer.graph import MICROSOFT, Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType
from graphrt.kernels.layers.rnn import Activations

_GATES = {"rnn": "h", "gru": "zrh", "lstm": "iofc"}
_WITH_BETA = ("Affine", "ScaledTanh", "HardSigmoid")
_WITH_ALPHA = (*_WITH_BETA, "LeakyRelu", "ThresholdedRelu", "Elu")
_NAMES = {name.lower(): name for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", *_WITH_ALPHA)}


@writes(*_GATES)
def recurrent(
    g: Graph,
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
