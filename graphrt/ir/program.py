"""A program: typed inputs and parameters, a list of ops in single assignment, and named outputs. And its text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import strings
from graphrt.ir.dtypes import DTYPES, dtype_name

PRIVATE = ("read_from", "memory")  # An entry of `Program.about` that is never saved.

Dim = int | str | None
"""A size, the name of a dynamic size (equal names must get equal sizes), or None for any size."""


@dataclass(frozen=True)
class TensorType:
    """What an input or parameter holds. None leaves the rank, or the dtype, open."""

    shape: tuple[Dim, ...] | None = None
    dtype: str | None = None
    sequence: bool = False  # A list of such tensors.
    optional: bool = False  # May be None, or left out.
    keys: str | None = None  # With "int64" or "string" here, it is no tensor but a dict of single values.

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(_format_dim, self.shape))
        text = f"dict of {self.keys} -> {self.dtype}" if self.keys else f"{self.dtype or 'any'}[{dims}]"
        text = f"list of {text}" if self.sequence else text
        return f"optional {text}" if self.optional else text


def new_hash(data: bytes, size: int = 20) -> Any:
    """A direct run seldom needs one, and importing `hashlib` loads OpenSSL."""
    import hashlib

    return hashlib.blake2b(data, digest_size=size)


def _format_dim(dim: Dim) -> str:
    return "?" if dim is None else str(dim) if str(dim).isprintable() else repr(dim)


@dataclass(frozen=True, repr=False)
class Tensor:
    """A constant in a program: row-major, little-endian bytes, one element per `itemsize`. For text, see `strings`."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(value: Any) -> Tensor:
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            return Tensor("string", array.shape, strings.to_bytes(array))
        name = dtype_name(array.dtype)
        return Tensor(name, array.shape, array.astype(DTYPES[name], copy=False).tobytes())

    @property
    def key(self) -> tuple[str, tuple[int, ...], bytes]:
        """Compares as the tensor does, and several times as fast."""
        return self.dtype, self.shape, self.data

    @cached_property
    def array(self) -> np.ndarray:
        """A read-only view of the bytes."""
        if self.dtype == "string":
            return strings.from_bytes(self.data, self.shape)
        return np.frombuffer(self.data, DTYPES[self.dtype]).reshape(self.shape)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape}, {new_hash(self.data, 16).hexdigest()})"


class Input(NamedTuple):
    name: str
    type: TensorType


class Param(NamedTuple):
    """A tensor that the checkpoint holds. Its shape is all integers."""

    name: str
    type: TensorType
    trainable: bool = True


class Output(NamedTuple):
    """`value` under the name that the caller sees. `type` is what the source declared, and is never enforced."""

    name: str
    value: str
    type: TensorType = TensorType()


def _frozen(value: Any) -> Any:
    """An attribute as immutable data: None, bool, int, float, str, Tensor, Program, or a tuple of those."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, (list, tuple, range)):
        return tuple(value if _PLAIN.issuperset(map(type, value)) else map(_frozen, value))
    if isinstance(value, np.dtype | type):
        return dtype_name(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if hasattr(value, "__array__"):
        return Tensor.of(value)
    raise GraphrtError(
        f"An attribute cannot hold a {type(value).__name__}. Use numbers, strings, arrays, programs or lists of them."
    )


_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, init=False)
class Op:
    """One step. An empty input name is an omitted operand; an empty output name drops that result."""

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    origin: str = ""  # The node of the source model that this came from, for messages and profiles.
    if TYPE_CHECKING:  # It is no field.
        subprograms: tuple[Program, ...] = field(init=False)

    def __init__(
        self,
        kind: str,
        inputs: Iterable[str],
        outputs: Iterable[str],
        attrs: Mapping[str, Any] = _NO_ATTRIBUTES,
        origin: str = "",
    ) -> None:
        """Written by hand, since a frozen dataclass's own takes three times as long, and passes make many ops."""
        frozen, subprograms = {}, []
        for name in sorted(attrs) if attrs else ():
            frozen[name] = value = attrs[name]
            if type(value) not in _PLAIN:
                frozen[name] = _frozen(value)
            elif type(value) is Program:
                subprograms.append(value)
        fields = self.__dict__
        fields["kind"], fields["inputs"], fields["outputs"] = kind, tuple(inputs), tuple(outputs)
        fields["attrs"], fields["origin"] = MappingProxyType(frozen) if frozen else _NO_ATTRIBUTES, origin
        fields["subprograms"] = tuple(subprograms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, (self.kind, self.inputs, self.outputs, dict(self.attrs), self.origin)

    def rewired(self, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Op:
        """The same op on other values."""
        new = object.__new__(Op)
        new.__dict__.update(self.__dict__, inputs=inputs, outputs=outputs)
        return new

    @property
    def label(self) -> str:
        """How a message names this op."""
        return f"{self.kind} op {self.origin or next(iter(self.outputs), '')!r}"


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """An immutable op list that compares by value.

    A sub-program sits in an attribute of an op. It is closed: it gets all that it reads through its inputs and then
    its parameters, by position. `overrides` lists parameters and constants that a caller may feed like inputs.

    `metadata` holds the model's own strings, such as its labels, and `about` says where it came from. Both are saved
    with the program. They do not change what it computes, so comparisons leave them out.
    """

    inputs: tuple[Input, ...] = ()
    params: tuple[Param, ...] = ()
    ops: tuple[Op, ...] = ()
    outputs: tuple[Output, ...] = ()
    overrides: tuple[Input, ...] = ()
    metadata: tuple[tuple[str, str], ...] = ()
    about: tuple[tuple[str, str], ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash of everything in the program but its metadata."""
        text = repr((self.inputs, self.params, self.outputs, self.overrides))
        hasher = new_hash(text.encode())
        for op in self.ops:
            hasher.update(repr((op.kind, op.inputs, op.outputs, tuple(op.attrs.items()), op.origin)).encode())
        return hasher.hexdigest()

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        """The names of the inputs, then those of the parameters."""
        return tuple(item.name for item in self.inputs) + tuple(item.name for item in self.params)

    @property
    def is_private(self) -> bool:
        """Whether it came from bytes, as a decrypted model does. Nothing of it is then written unless the user asks."""
        return PRIVATE in self.about

    def with_metadata(self, metadata: Mapping[str, str]) -> Program:
        """This program with `metadata` in place of its own."""
        if not isinstance(metadata, Mapping):
            raise GraphrtError(f"Metadata is a dict of strings, but got a {type(metadata).__name__}.")
        for key, value in metadata.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise GraphrtError(
                    f"Metadata is a dict of strings, but the entry {key!r} is {value!r:.60}. Use `json.dumps` on it."
                )
            if re.search(r"[\ud800-\udfff]", key + value):
                raise GraphrtError(f"The metadata's entry {key!r} holds a lone surrogate, so it is not valid text.")
        pairs = tuple((str(key), str(value)) for key, value in metadata.items())
        return self if pairs == self.metadata else replace(self, metadata=pairs)

    def with_shapes(self, shapes: Mapping[str, Iterable[Dim]]) -> Program:
        """This program with these shapes declared for some of its inputs."""
        inputs = (Input(n, replace(t, shape=tuple(shapes[n])) if n in shapes else t) for n, t in self.inputs)
        return replace(self, inputs=tuple(inputs))

    def walk(self) -> Iterator[Op]:
        """Every op, those of sub-programs included."""
        for op in self.ops:
            yield op
            for subprogram in op.subprograms:
                yield from subprogram.walk()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Program of {len(self.ops)} ops, {self.digest}>"

    def __str__(self) -> str:
        return format_program(self)


_PLAIN = frozenset((type(None), bool, int, float, str, Tensor, Program))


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
            if isinstance(value, Program):
                yield f"  {name}:"
                yield from (f"    {line}" for line in _lines(value, {}))
    for output in program.outputs:
        source = "" if output.name == output.value else f" = {format_name(output.value)}"
        yield f"output {format_name(output.name)}{source}"


def _op_line(op: Op, types: Mapping[str, object]) -> str:
    results = ", ".join(format_name(name) + (f": {types[name]}" if name in types else "") for name in op.outputs)
    attrs = [f"{name}={_attribute(value)}" for name, value in op.attrs.items() if not isinstance(value, Program)]
    call = f"{op.kind}({', '.join([*map(format_name, op.inputs), *attrs])})"
    origin = f"  # {format_name(op.origin)}" if op.origin and op.origin not in op.outputs else ""
    return f"{results} = {call}{origin}" if results else call + origin


def _attribute(value: Any) -> str:
    if isinstance(value, Tensor):
        small = math.prod(max(n, 1) for n in value.shape) <= 8  # An empty tensor can still be many empty lists.
        return f"{value.dtype}({value.array.tolist()})" if small else f"{value.dtype}{list(value.shape)}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    return repr(value)
