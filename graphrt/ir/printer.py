"""Programs as text, one line per op."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphrt.ir.program import Op, Program


def format_program(program: Program, types: Mapping[str, object] | None = None) -> str:
    """`types` adds what is known about the top-level values to their lines."""
    return "\n".join(_lines(program, types or {}))


def format_name(name: str) -> str:
    """A value's name, quoted where it would not read as one word. Control characters come out escaped."""
    if not name:
        return "_"
    return name if re.fullmatch(r"[\w%./:@-]+", name) else repr(name)


def _lines(program: Program, types: Mapping[str, object]) -> Iterator[str]:
    for item in program.inputs:
        yield f"input {format_name(item.name)}: {item.type}"
    for item in program.overrides:
        yield f"override {format_name(item.name)}: {item.type}"
    for param in program.params:
        yield f"param {format_name(param.name)}: {param.type}{'' if param.trainable else ', frozen'}"
    for op in program.ops:
        yield _op_line(op, types)
        for name, value in op.attrs.items():
            if _is_program(op, value):
                yield f"  {name}:"
                yield from (f"    {line}" for line in _lines(value, {}))
    for output in program.outputs:
        source = "" if output.name == output.value else f" = {format_name(output.value)}"
        yield f"output {format_name(output.name)}{source}"


def _op_line(op: Op, types: Mapping[str, object]) -> str:
    results = ", ".join(format_name(name) + (f": {types[name]}" if name in types else "") for name in op.outputs)
    attrs = [f"{name}={_attribute(value)}" for name, value in op.attrs.items() if not _is_program(op, value)]
    call = f"{op.kind}({', '.join([*map(format_name, op.inputs), *attrs])})"
    origin = f"  # {format_name(op.origin)}" if op.origin and op.origin not in op.outputs else ""
    return f"{results} = {call}{origin}" if results else call + origin


def _is_program(op: Op, value: Any) -> bool:
    return any(value is program for program in op.subprograms)


def _attribute(value: Any) -> str:
    if hasattr(value, "dtype"):
        small = math.prod(max(n, 1) for n in value.shape) <= 8  # An empty tensor can still be many empty lists.
        return f"{value.dtype}({value.array.tolist()})" if small else f"{value.dtype}{list(value.shape)}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    return repr(value)
