"""Users' own functions for source ops that the importers do not know, and for ops that the ONNX writer does not."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from graphrt.errors import GraphrtError
from graphrt.ir.schema import signature_of

F = TypeVar("F", bound=Callable[..., Any])

USER_LOWERINGS: dict[tuple[str, str], Callable[..., Any]] = {}
"""(format, op type) -> function. An ONNX op outside the standard domain is named "domain.OpType"."""
USER_FORMS: dict[str, Callable[..., Any]] = {}
"""The ONNX form of each op of a user's."""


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


def onnx_form(op: str) -> Callable[[F], F]:
    """Say how an op of yours is written as ONNX: by `function(g, *operands, **attributes)`, which gives its results.

    `g.node("Sin", x)` adds a standard ONNX node, and `g.op("sin", x)` any other op that has a form. Values have
    Python's arithmetic and comparisons.
    """
    if not isinstance(op, str):
        raise GraphrtError("@graphrt.onnx_form needs the op's name, as in @graphrt.onnx_form('snake').")
    if signature_of(op).builtin:
        raise GraphrtError(f"The op {op!r} is built in. Only an op from @graphrt.op takes an ONNX form of yours.")

    def register(function: F) -> F:
        if USER_FORMS.setdefault(op, function) is not function:
            raise GraphrtError(f"The op {op!r} has an ONNX form already. A form is never replaced.")
        return function

    return register
