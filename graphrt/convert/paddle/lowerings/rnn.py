"""Recurrent layers."""

from typing import Any, Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import Vars, lowers
from graphrt.errors import GraphrtError

_CELLS: dict[str, tuple[str, dict[str, Any]]] = {
    "LSTM": ("lstm", {"gates": "ifco"}),
    "GRU": ("gru", {"gates": "rzh", "linear_before_reset": True}),
    "RNN_TANH": ("rnn", {}),
    "RNN_RELU": ("rnn", {"activations": [("relu", 0.0, 0.0)]}),
}


@lowers("rnn", "rnn(Input, PreState, WeightList, SequenceLength) -> Out, DropoutState, State")
def rnn(
    s: BlockBuilder,
    x: Var,
    states: Vars,
    weights: Vars,
    lengths: Var | None = None,
    dropout_state: Var | None = None,
    *,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
    is_test: bool = True,
    input_size: int = 0,
    hidden_size: int = 0,
) -> tuple[Var, None, list[Var]]:
    """`weights` has two matrices for every layer and direction, then two biases for each. They imply the sizes."""
    if dropout_prob and not is_test:
        raise GraphrtError(f"Its attribute dropout_prob={dropout_prob} is not supported with is_test=False.")
    kind, attrs = _CELLS[mode]
    directions = 1 + is_bidirec
    cells = num_layers * directions
    if len(weights) != 4 * cells:
        raise GraphrtError(f"It has {len(weights)} weights, but {cells} cells need {4 * cells}.")
    finals = []
    for layer in range(num_layers):
        outputs = []
        for direction in range(directions):
            cell = layer * directions + direction
            own = (*weights[2 * cell : 2 * cell + 2], *weights[2 * (cells + cell) : 2 * (cells + cell) + 2])
            initial = [s.op("gather", state, cell) for state in states]
            y, *final = s.ops(
                kind, x, *own, lengths, *initial, reverse=direction == 1, outputs=1 + len(states), **attrs
            )
            outputs.append(y)
            finals.append(final)
        x = s.op("concat", *outputs, axis=2) if is_bidirec else outputs[0]
    return x, None, [s.op("stack", *state) for state in zip(*finals, strict=True)]
