"""The names in a program: of its values, its dims and its metadata."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from graphrt.ir import Output, Program
from graphrt.ir.metadata import CLASS_METADATA as CLASS_METADATA


def nearest(name: Any, known: Iterable[str]) -> str:
    """A sentence with the names that `name` may be a slip for."""
    names = [item for item in dict.fromkeys(known) if not item.startswith("%")][:20_000]
    holding = [item for item in names if str(name).lower() in item.lower()][::-1]  # A part of a path; the last first.
    close = list(dict.fromkeys(difflib.get_close_matches(str(name), names, n=3) + holding[:3]))
    close = close or difflib.get_close_matches(str(name), names, 3, 0)
    return f"Nearest names: {', '.join(map(repr, close))}." if close else "There are none."


def named_values(program: Program) -> dict[str, Output]:
    """Every value as an output, by its own name and by that of each output that returns it."""
    values = (*program.arguments, *(name for op in program.ops for name in op.outputs if name))
    return {name: Output(name, name) for name in values} | {output.name: output for output in program.outputs}


def dim_names(program: Program) -> set[str]:
    """The names of the dynamic dims of the inputs and outputs."""
    types = [item.type for item in program.inputs] + [item.type for item in program.outputs]
    return {dim for type_ in types for dim in type_.shape or () if isinstance(dim, str)}


def unused_name(wanted: str, taken: Collection[str]) -> str:
    name, count = wanted, 1
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name


def without(program: Program, keys: Collection[str]) -> Program:
    """The program without this metadata."""
    return replace(program, metadata=tuple(pair for pair in program.metadata if pair[0] not in keys))
