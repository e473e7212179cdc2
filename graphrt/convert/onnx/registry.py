"""The table of lowerings, and what a lowering is written with.

A lowering is `function(node, *inputs, **attributes)`. Its signature is the schema: an input or attribute that it does
not take is refused by name. It adds ops to `node.b`, and returns the value of each output of the node.

    @lowers("Flatten")
    def flatten(node: Node, x: str, *, axis: int = 1) -> str:
        return node.b.op("flatten", x, axis=axis)

An input is a value, or None where the node omits it. An attribute arrives as an int, a float, a str, a NumPy array, a
GraphProto or a tuple of those, and is checked against its annotation. Lowerings see no shapes and no dtypes: what
depends on them is the kernel's job.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Program
from graphrt.ir.schema import accepts

F = TypeVar("F", bound=Callable[..., Any])


class Node(Protocol):
    """The node being lowered."""

    b: Builder
    op_type: str  # With its domain, outside the standard one: "com.microsoft.Gelu".
    opset: int  # The version of the node's domain.
    outputs: Sequence[str]  # An empty name is an output that nothing wants.
    nested: bool  # It is in a subgraph.

    def wants(self, index: int) -> bool:
        """Whether the node has this output. A lowering may return None for one that it has not, or leave it off."""

    def known(self, value: str | None) -> np.ndarray | None:
        """The data of `value` if the file stores it, else None. It then belongs to the program, not to the params."""

    def untrainable(self, *values: str | None) -> None:
        """Say that stored tensors behind these values are not weights: statistics, masks, scales and the like."""

    def subprograms(self, *graphs: Any) -> tuple[list[Program], list[str]]:
        """Lower graph attributes. Each program takes its graph's inputs, then the outer values that are returned."""


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    since: int

    @cached_property
    def _parameters(self) -> tuple[list[inspect.Parameter], dict[str, inspect.Parameter]]:
        _, *items = inspect.signature(self.function, eval_str=True).parameters.values()
        inputs = [item for item in items if item.kind in (item.POSITIONAL_OR_KEYWORD, item.VAR_POSITIONAL)]
        return inputs, {item.name: item for item in items if item.kind in (item.KEYWORD_ONLY, item.VAR_KEYWORD)}

    def __call__(self, node: Node, inputs: Sequence[str | None], attrs: Mapping[str, Any]) -> Any:
        self._check_inputs(inputs)
        self._check_attributes(attrs)
        return self.function(node, *inputs, **attrs)

    def _check_inputs(self, inputs: Sequence[str | None]) -> None:
        taken = self._parameters[0]
        named = [item for item in taken if item.kind is not item.VAR_POSITIONAL]
        if len(inputs) > len(named) == len(taken):
            raise GraphrtError(f"It has {len(inputs)} inputs, and at most {len(named)} are supported.")
        for index, item in enumerate(named):
            if item.default is item.empty and (index >= len(inputs) or inputs[index] is None):
                raise GraphrtError(f"It lacks input {index} ({item.name}), which is required.")

    def _check_attributes(self, attrs: Mapping[str, Any]) -> None:
        taken = self._parameters[1]
        takes_all = any(item.kind is item.VAR_KEYWORD for item in taken.values())
        for name, value in attrs.items():
            if name not in taken and not takes_all:
                raise GraphrtError(f"The attribute {name!r} is not supported. Supported: {', '.join(taken) or 'none'}.")
            if name in taken and not accepts(taken[name].annotation, value):
                expected = inspect.formatannotation(taken[name].annotation).replace("Literal", "one of ")
                raise GraphrtError(f"{name}={value!r:.100} is not supported. The attribute takes {expected}.")
        for name, item in taken.items():
            if item.kind is item.KEYWORD_ONLY and item.default is item.empty and name not in attrs:
                raise GraphrtError(f"It lacks the attribute {name!r}, which is required.")


LOWERINGS: dict[str, list[Lowering]] = {}
"""Op type -> its lowerings, oldest first."""


def lowers(*op_types: str, since: int = 1) -> Callable[[F], F]:
    """Register a lowering, from opset `since` until the next one's. Outside the standard domain: "domain.OpType"."""

    def register(function: F) -> F:
        for op_type in op_types:
            versions = LOWERINGS.setdefault(op_type, [])
            if any(item.since == since for item in versions):
                raise GraphrtError(f"{op_type} has two lowerings for opset {since}.")
            versions.append(Lowering(function, since))
            versions.sort(key=lambda item: item.since)
        return function

    return register


def lowering_for(op_type: str, opset: int) -> Lowering | None:
    return next((item for item in reversed(LOWERINGS.get(op_type, ())) if item.since <= opset), None)
