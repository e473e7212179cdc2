"""The tables of readers and writers, which `ops/` fills and describes."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol, TypeVar

import numpy as np

from graphrt.convert.onnx.catalogue import FAMILIES
from graphrt.errors import GraphrtError
from graphrt.forks import Lock
from graphrt.ir import Builder, Program
from graphrt.ir.schema import check_for

MICROSOFT, CLASSICAL = "com.microsoft", "ai.onnx.ml"
LAST, BEFORE_FIRST = 2**63 - 1, -(2**63)  # The ends of a slice that runs to the end, forwards and backwards.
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


ONNX_LOWERINGS: dict[str, list[Lowering]] = {}
"""Op type -> its lowerings, oldest first."""
FORMS: dict[str, Callable[..., Any]] = {}
"""The kind of one of our ops -> its writer."""
COMPLEX: dict[str, Callable[..., Any]] = {}
"""For an op with a complex operand."""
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


def writes(*kinds: str, table: dict[str, Callable[..., Any]] = FORMS) -> Callable[[F], F]:
    """Register the writer of these ops."""

    def register(function: F) -> F:
        for kind in kinds:
            if table.setdefault(kind, function) is not function:
                raise GraphrtError(f"The op {kind!r} has two writers.")
        return function

    return register


_HOMES = {op_type: family for family, op_types in FAMILIES.items() for op_type in op_types.split()}


@lru_cache(1024)
def lowering_for(op_type: str, opset: int) -> Lowering | None:
    """An op that the catalogue does not list yet may be in any family."""
    import_families(*[_HOMES[op_type]] if op_type in _HOMES else FAMILIES)
    return next((item for item in reversed(ONNX_LOWERINGS.get(op_type, ())) if item.since <= opset), None)


def import_families(*families: str) -> None:
    with _importing():
        for family in families:
            importlib.import_module(f"{__package__}.ops.{family}")


def all_lowerings() -> dict[str, list[Lowering]]:
    """This fills the tables of writers too."""
    import_families(*FAMILIES)
    return ONNX_LOWERINGS
