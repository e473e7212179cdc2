"""Dataclasses whose fields say what they may hold. A recipe comes from a stranger, and options come from a caller."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from graphrt.errors import GraphrtError

Record = TypeVar("Record")


class Check(NamedTuple):
    wanted: str  # Ends the sentence "It must be ...".
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


FLAG = Check("true or false", lambda value: isinstance(value, bool))
PATH = Check("a path", lambda value: isinstance(value, str | os.PathLike) and "\0" not in str(value), Path)
FUNCTION = Check("a function", callable)


def whole(low: int, high: int = 2**31 - 1) -> Check:
    def accepts(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high

    return Check(f"a whole number from {low:,} to {high:,}", accepts, int)


def number(low: float, high: float = math.inf) -> Check:
    def accepts(value: Any) -> bool:
        return not isinstance(value, bool) and isinstance(value, Real) and low <= value <= min(high, 1e300)  # type: ignore[operator]

    return Check(f"a number from {low:g} {'up' if high == math.inf else f'to {high:g}'}", accepts, float)


def text(longest: int = 10_000) -> Check:
    def accepts(value: Any) -> bool:
        return isinstance(value, str) and len(value) <= longest and value.encode(errors="ignore").decode() == value

    return Check(f"a text of at most {longest:,} characters", accepts)


def one_of(*names: str) -> Check:
    return Check(f"one of {', '.join(map(repr, names))}", lambda value: isinstance(value, str) and value in names)


def list_of(check: Check, least: int, most: int) -> Check:
    """A value alone stands for a list of the least length."""

    def listed(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple) else [value] * max(least, 1)

    def accepts(value: Any) -> bool:
        return least <= len(listed(value)) <= most and all(map(check.accepts, listed(value)))

    count = f"{most:,}" if least == most else f"{least} to {most:,}"
    return Check(f"{count} values, each {check.wanted}", accepts, lambda v: tuple(map(check.convert, listed(v))))


def either(first: Check, second: Check) -> Check:
    return Check(
        f"{first.wanted}, or {second.wanted}",
        lambda value: first.accepts(value) or second.accepts(value),
        lambda value: (first if first.accepts(value) else second).convert(value),
    )


def holding(check: Check, default: Any = None) -> Any:
    """A field of a dataclass. None stands for its default."""
    return dataclasses.field(default=default, metadata={"check": check})


def names_of(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if "check" in field.metadata]


def checked(kind: type[Record], values: Any, what: str) -> Record:
    """The dataclass `kind` with these values. `what` is the word for one of them, such as "option"."""
    if not isinstance(values, Mapping):
        raise GraphrtError(f"The {what}s must be named values, but are {values!r:.60}.")
    checks = {field.name: field.metadata.get("check") for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    converted = {}
    for name, value in values.items():
        if (check := checks.get(name)) is None:
            raise GraphrtError(f"There is no {what} {name!r:.60}. There are: {', '.join(names_of(kind)) or 'none'}.")
        if value is not None:
            if not check.accepts(value):
                raise GraphrtError(f"The {what} {name!r} is {value!r:.60}, but must be {check.wanted}.")
            converted[name] = check.convert(value)
    return kind(**converted)


def changed(record: Any) -> dict[str, Any]:
    """The checked fields that differ from their defaults."""
    fields = (field for field in dataclasses.fields(record) if "check" in field.metadata)
    return {field.name: value for field in fields if (value := getattr(record, field.name)) != field.default}
