"""The table of lowerings. One function serves an op in both program formats.

Its positional parameters are the PIR op's operands, and its keyword-only ones the PIR op's attributes. A legacy op
is mapped onto them by a line such as

    reduce_sum(X, AxisTensor|dim, keepdim=keep_dim) -> Out

Each argument lists where it may come from, input slots or attributes, and the first that the op has is taken. A bare
name stands for `name(X) -> Out`, or `name(X, Y) -> Out`. Attributes that are not mentioned keep their names.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar

from graphrt.convert.paddle.builder import Var
from graphrt.convert.paddle.graph import Format

Vars = Annotated[Sequence[Var], "list"]
"""An operand that is a list of tensors."""
Ints = Annotated[Var, "ints"]
"""An operand that Paddle gives as an attribute, a tensor or a list of scalars. It arrives as one int64 vector."""
DType = Annotated[str | None, "dtype"]
"""An attribute that names a dtype, or leaves it open."""

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    renames: Mapping[str, str]  # Attribute names: the file's -> the function's.
    sources: tuple[tuple[str, ...], ...] = ()  # For each operand, the legacy slots and attributes that may hold it.
    outputs: tuple[str, ...] = ()  # The legacy slot of each result.

    @cached_property
    def operands(self) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self.function).parameters.values())
        return [item for item in parameters[1:] if item.kind is not item.KEYWORD_ONLY]

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters
        return {name: item for name, item in parameters.items() if item.kind is item.KEYWORD_ONLY}


PADDLE_LOWERINGS: dict[Format, dict[str, Lowering]] = {"legacy": {}, "pir": {}}


def lowers(pir: str, *legacy: str, renames: Mapping[str, str] | None = None) -> Callable[[F], F]:
    """Register a function for the PIR ops named in `pir`, separated by spaces, and for each line of `legacy`.

    `renames` gives our name for attributes that have another in some of these ops, or in some versions of Paddle.
    """

    def register(function: F) -> F:
        shared = Lowering(function, renames or {})
        entries: list[tuple[Format, str, Lowering]] = [("pir", name, shared) for name in pir.split()]
        entries += [("legacy", *_parse(line, shared)) for line in legacy]
        for format_, name, lowering in entries:
            if PADDLE_LOWERINGS[format_].setdefault(name, lowering) is not lowering:
                raise ValueError(f"The {format_} op {name!r} has two lowerings.")
        return function

    return register


def _parse(line: str, shared: Lowering) -> tuple[str, Lowering]:
    match = re.fullmatch(r"(\w+)(?:\((.*)\))?(?: -> (.*))?", line)
    assert match, line
    name, arguments, outputs = match.groups()
    items = ["X", "Y"][: len(shared.operands)] if arguments is None else arguments.replace(",", " ").split()
    sources = tuple(tuple(item.split("|")) for item in items if "=" not in item)
    renames = {theirs: ours for ours, _, theirs in (item.partition("=") for item in items) if theirs}
    return name, Lowering(
        shared.function, {**shared.renames, **renames}, sources, tuple((outputs or "Out").split(", "))
    )
