"""The table of lowerings, and what a lowering is written with.

A lowering is `function(node, *inputs, **attributes)`. Its signature is the schema: an input or attribute that it does
not take is refused by name. It adds ops to `node.b`, and returns the value of each output of the node.

    @lowers("Flatten")
    def flatten(node: Node, x: str, *, axis: int = 1) -> str:
        return node.b.op("as_matrix", x, axis=axis)

An input is a value, or None where the node omits it. An attribute arrives as an int, a float, a str, a NumPy array, a
GraphProto or a tuple of those, and is checked against its annotation. Lowerings see no shapes and no dtypes: what
depends on them is the kernel's job.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol, TypeVar

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.forks import Lock
from graphrt.ir import Builder, Program
from graphrt.ir.schema import check_for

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

    def peek(self, value: str | None) -> np.ndarray | None:
        """As `known`, but the value stays a parameter, and so may change later."""

    def untrainable(self, *values: str | None) -> None:
        """Say that stored tensors behind these values are not weights: statistics, masks, scales and the like."""

    def fitted(self, attribute: str) -> str:
        """The attribute's list of floats as a parameter, which is named NODE.ATTRIBUTE."""

    def subprograms(self, *graphs: Any) -> tuple[list[Program], list[str]]:
        """Lower graph attributes. Each program takes its graph's inputs, then the outer values that are returned."""


class Lowering:
    def __init__(self, function: Callable[..., Any], since: int) -> None:
        self.function, self.since = function, since

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [item for item in self._parameters if item.kind is item.POSITIONAL_OR_KEYWORD]

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        return {item.name: item for item in self._parameters if item.kind is item.KEYWORD_ONLY}

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]

    @cached_property
    def _required(self) -> tuple[list[int], list[str]]:
        """The places of the required inputs, and the names of the required attributes."""
        inputs = [index for index, item in enumerate(self.inputs) if item.default is item.empty]
        return inputs, [name for name, item in self.attributes.items() if item.default is item.empty]

    @cached_property
    def _checks(self) -> dict[str, Callable[[Any], bool]]:
        return {name: check_for(item.annotation) for name, item in self.attributes.items()}

    def takes_more(self, kind: Any) -> bool:
        """Whether the function has a * or a ** parameter, as `kind` says."""
        return any(item.kind is kind for item in self._parameters)

    def __call__(self, node: Node, inputs: Sequence[str | None], attrs: Mapping[str, Any]) -> Any:
        self._check_inputs(inputs)
        self._check_attributes(attrs)
        return self.function(node, *inputs, **attrs)

    def _check_inputs(self, inputs: Sequence[str | None]) -> None:
        if len(inputs) > len(self.inputs) and not self.takes_more(inspect.Parameter.VAR_POSITIONAL):
            raise GraphrtError(f"It has {len(inputs)} inputs, and at most {len(self.inputs)} are supported.")
        for index in self._required[0]:
            if index >= len(inputs) or inputs[index] is None:
                raise GraphrtError(f"It lacks input {index} ({self.inputs[index].name}), which is required.")

    def _check_attributes(self, attrs: Mapping[str, Any]) -> None:
        taken = self._checks
        for name, value in attrs.items():
            if name not in taken and not self.takes_more(inspect.Parameter.VAR_KEYWORD):
                raise GraphrtError(f"The attribute {name!r} is not supported. Supported: {', '.join(taken) or 'none'}.")
            if name in taken and not taken[name](value):
                expected = inspect.formatannotation(self.attributes[name].annotation).replace("Literal", "one of ")
                raise GraphrtError(f"{name}={value!r:.100} is not supported. The attribute takes {expected}.")
        for name in self._required[1]:
            if name not in attrs:
                raise GraphrtError(f"It lacks the attribute {name!r}, which is required.")


def refuse_inputs(**inputs: str | None) -> None:
    """Refuse the optional inputs that are there, by their names in the schema."""
    for name, value in inputs.items():
        if value:
            raise GraphrtError(f"The input {name} is not supported. Export the model without it.")


FAMILIES = (
    *("elementwise", "shape", "reduce", "index", "norm", "conv", "vision", "random", "control", "quantize", "rnn"),
    *("signal", "attention", "fused", "fused_attention", "grouped_attention", "fused_quantized", "experts"),
    *("encoders", "predictors", "forests", "text", "retired", "optimizers"),
)
"""The files in `lowerings/`, most used first. They are imported until an op is found, so all its versions share one."""

ONNX_LOWERINGS: dict[str, list[Lowering]] = {}
"""Op type -> its lowerings, oldest first."""
_importing = Lock()


def lowers(*op_types: str, since: int = 1) -> Callable[[F], F]:
    """Register a lowering, from opset `since` until the next one's. Outside the standard domain: "domain.OpType"."""

    def register(function: F) -> F:
        for op_type in op_types:
            versions = ONNX_LOWERINGS.setdefault(op_type, [])
            if any(item.since == since for item in versions):
                raise GraphrtError(f"{op_type} has two lowerings for opset {since}.")
            versions.append(Lowering(function, since))
            versions.sort(key=lambda item: item.since)
        return function

    return register


@lru_cache(1024)
def lowering_for(op_type: str, opset: int) -> Lowering | None:
    with _importing():
        for family in FAMILIES:
            if op_type not in ONNX_LOWERINGS:
                importlib.import_module(f"{__package__}.lowerings.{family}")
    return next((item for item in reversed(ONNX_LOWERINGS.get(op_type, ())) if item.since <= opset), None)


def all_lowerings() -> dict[str, list[Lowering]]:
    lowering_for("", 0)  # No file has it.
    return ONNX_LOWERINGS
