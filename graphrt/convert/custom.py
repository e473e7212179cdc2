"""Users' own functions for source ops that the importers do not know."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from graphrt.errors import GraphrtError

F = TypeVar("F", bound=Callable[..., Any])

USER_LOWERINGS: dict[tuple[str, str], Callable[..., Any]] = {}
"""(format, op type) -> function. An ONNX op outside the standard domain is named "domain.OpType"."""


def lowering(source: Literal["onnx", "paddle"], op_type: str) -> Callable[[F], F]:
    """Map an op that the importer does not know to `function(builder, *inputs, **attributes)`.

    The function adds ops to the builder, and returns the value of the node's output, or a tuple of them. An omitted
    input is None. A legacy Paddle op's inputs and outputs come in the order of their sorted slot names.
    """
    if source not in ("onnx", "paddle"):
        raise GraphrtError(f"{source!r} is not a format that graphrt imports. Use 'onnx' or 'paddle'.")

    def register(function: F) -> F:
        if (source, op_type) in USER_LOWERINGS:
            raise GraphrtError(f"The {source} op {op_type!r} has a lowering already. A lowering is never replaced.")
        USER_LOWERINGS[source, op_type] = function
        return function

    return register
