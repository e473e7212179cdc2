"""Op signatures: what the verifier, the passes and the planner know about each op.

The kernel table fills `SIGNATURES` as ops are defined.
"""

import difflib
import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import call
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from graphrt.errors import GraphrtError
from graphrt.ir.program import Op

Role = Literal["array", "static", "host", "shaped"]
REQUIRED = inspect.Parameter.empty


class Operand(NamedTuple):
    name: str
    role: Role
    optional: bool = False
    variadic: bool = False


class Attribute(NamedTuple):
    annotation: Any
    default: Any = REQUIRED


@dataclass(frozen=True, eq=False)
class Signature:
    name: str
    operands: tuple[Operand, ...]
    attributes: Mapping[str, Attribute]
    context: bool = False  # The kernel's first argument is a Context.
    folds: bool = False  # Small constant operands are worked on at once, with NumPy, rather than compiled.
    effects: bool = False  # The op touches files: it is never dropped or reordered with another such op.
    random: bool = False  # The result depends on the seed of the run.
    jax_only: bool = False  # The built-in kernel does not work on NumPy arrays.
    validate: Callable[..., None] | None = None  # Takes all attributes, and refuses those that do not fit together.

    def roles(self, count: int) -> tuple[Role, ...]:
        """The role of each of `count` operands."""
        return self._roles[:count] + self._roles[-1:] * (count - len(self._roles))

    @cached_property
    def _roles(self) -> tuple[Role, ...]:
        return tuple(operand.role for operand in self.operands)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: item.default for name, item in self.attributes.items() if item.default is not REQUIRED}

    @cached_property
    def takes_only_arrays(self) -> bool:
        return all(role == "array" for role in self._roles)

    @cached_property
    def checks(self) -> dict[str, Callable[[Any], bool]]:
        return {name: check_for(item.annotation) for name, item in self.attributes.items()}

    @cached_property
    def required(self) -> tuple[list[int], list[str]]:
        """The places of the operands, and the names of the attributes, that an op must have."""
        places = [index for index, item in enumerate(self.operands) if not (item.optional or item.variadic)]
        return places, [name for name in self.attributes if name not in self.defaults]

    def __str__(self) -> str:
        operands = [
            f"{'*' * item.variadic}{item.name}{'?' * item.optional}{'' if item.role == 'array' else ': ' + item.role}"
            for item in self.operands
        ]
        attrs = [f"{name}={self.defaults[name]!r}" if name in self.defaults else name for name in self.attributes]
        return f"{self.name}({', '.join(operands)}{'; ' * bool(attrs)}{', '.join(attrs)})"


SIGNATURES: dict[str, Signature] = {}


def signature_of(kind: str) -> Signature:
    if kind not in SIGNATURES:
        close = difflib.get_close_matches(str(kind), SIGNATURES, n=1)
        advice = f"Did you mean {close[0]!r}? Otherwise install" if close else "Install"
        raise GraphrtError(
            f"There is no op named {kind!r}. {advice} the plugin that provides it, or define it with @graphrt.op."
        )
    return SIGNATURES[kind]


def attributes_of(op: Op) -> dict[str, Any]:
    """The op's attributes, with the defaults filled in."""
    return {**SIGNATURES[op.kind].defaults, **op.attrs}


def has_effects(op: Op) -> bool:
    return SIGNATURES[op.kind].effects or any(has_effects(inner) for sub in op.subprograms for inner in sub.ops)


def is_random(op: Op) -> bool:
    return SIGNATURES[op.kind].random or any(is_random(inner) for sub in op.subprograms for inner in sub.ops)


def check_for(annotation: Any) -> Callable[[Any], bool]:
    """A test of whether an attribute's value fits its annotation. A Literal lists the values that are supported."""
    if annotation is float:
        return lambda value: type(value) in (int, float)
    if annotation in (bool, int, str, type(None)):
        return lambda value: type(value) is annotation
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return args.__contains__
    checks = [check_for(item) for item in args] if origin in (Union, types.UnionType, tuple) else []
    if origin in (Union, types.UnionType):
        return lambda value: any(check(value) for check in checks)
    if origin is tuple and args[-1] is Ellipsis:
        return lambda value: isinstance(value, tuple) and all(map(checks[0], value))
    if origin is tuple:
        return lambda value: isinstance(value, tuple) and len(value) == len(checks) and all(map(call, checks, value))
    if isinstance(annotation, type) and annotation not in (Any, REQUIRED, list):
        return lambda value: isinstance(value, annotation)
    return lambda _: True
