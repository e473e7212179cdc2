"""The builder that lowerings write to. It also knows what the file declares about each value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphrt.convert.paddle.graph import Node, check_size
from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Dim, Op, TensorType, is_inexact

Var = str
"""A value of the program being built."""
Binding = Var | tuple[Var, ...]
"""What a Paddle variable holds: one value, or the list that PIR's `combine` packs."""


class BlockBuilder(Builder):
    """One block's program, and the value that each Paddle variable has at this point of it."""

    node: Node  # The one being lowered.
    result: TensorType  # What the file declares for its first result.
    result_count: int  # How many tensors that result has.

    def __init__(self, reserved: Iterable[str] = (), *, is_legacy: bool) -> None:
        super().__init__(reserved)
        self.is_legacy = is_legacy
        self.variables: dict[str, Binding] = {}
        self.types: dict[Var, TensorType] = {}
        self.constants: dict[Var, np.ndarray] = {}
        self.pieces: dict[Var, list[Var]] = {}  # What a vector was joined from.
        self.ranges: dict[Var, tuple[Var, ...]] = {}  # The start, step and length of an integer range, as int64.
        self.counts: dict[Var, Var] = {}  # How many of a value's rows belong to each image: Paddle's hidden LoD.
        self.codes: dict[Var, Var | None] = {}  # Floats that hold int8 numbers, and what `quantize` rounds to those.
        self.statistics: set[Var] = set()  # Values that an op reads as running statistics or quantisation scales.
        self.names: set[str] = set()  # The source's names that values have been given.

    def _add(self, op: Op) -> None:
        self._ops.append(op)
        check_size(len(self._ops), 0)  # One op of the file can stand for very many of ours.
        if op.kind == "constant":
            self.constants[op.outputs[0]] = op.attrs["value"].array

    def read(self, name: str, node: Node) -> Binding:
        """The value of a variable that `node` reads. A legacy tensor array starts out empty."""
        if name not in self.variables:
            if not node.types.get(name, TensorType()).sequence:
                raise GraphrtError(f"It reads {name!r}, which no input, parameter or earlier op defines.")
            self.variables[name] = self.op("sequence")
        return self.variables[name]

    def mark(self) -> int:
        return len(self._ops)

    def rename(self, since: int, names: dict[Var, str]) -> dict[Var, str]:
        """Rename those of `names` that ops after the mark `since` define, and return them."""
        done = {old: names[old] for op in self._ops[since:] for old in op.outputs if old in names}
        self._rename_since(since, done)
        facts: tuple[dict[Var, Any], ...] = (self.constants, self.pieces, self.ranges, self.counts, self.codes)
        for known in facts:
            known.update({new: known[old] for old, new in done.items() if old in known})
        self.counts.update({new: done[old] for new in done.values() if (old := self.counts.get(new)) in done})
        return done

    def type(self, x: Var) -> TensorType:
        return self.types.get(x, TensorType())

    def shape(self, x: Var) -> tuple[Dim, ...]:
        shape = self.type(x).shape
        if shape is None:
            raise GraphrtError(f"The file does not give the rank of {x!r}.")
        return shape

    def rank(self, x: Var) -> int:
        return len(self.shape(x))

    def dtype(self, x: Var) -> str:
        dtype = self.type(x).dtype
        if dtype is None:
            raise GraphrtError(f"The file does not give the dtype of {x!r}.")
        return dtype

    def is_array(self, x: Var) -> bool:
        """Whether `x` is a tensor array, which is a sequence here."""
        return self.type(x).sequence

    def wants(self, slot: str) -> bool:
        """Whether a legacy op lists this optional output. A PIR op lists them all."""
        return not self.is_legacy or slot in self.node.outputs

    def ints(self, x: Var, what: str) -> list[int]:
        """The integers in an operand that must be a constant."""
        if x not in self.constants:
            raise GraphrtError(f"Its {what} is computed by the model, and only a constant one is supported.")
        return [int(n) for n in self.constants[x].reshape(-1)]

    def number(self, x: Var, what: str) -> Any:
        if x not in self.constants:
            raise GraphrtError(f"Its {what} is computed by the model, and only a constant one is supported.")
        return self.constants[x].item()

    def vector(self, *parts: Var | int | Sequence[int]) -> Var:
        """Join numbers, lists and integer tensors of rank 0 or 1 into one int64 vector."""
        data = [self.constants.get(part) if isinstance(part, str) else np.array(part, np.int64) for part in parts]
        if len(parts) == 1 and isinstance(parts[0], str) and self.type(parts[0]).dtype == "int64" and _is_flat(data[0]):
            return parts[0]
        if all(item is not None for item in data):
            return self.constant([int(n) for item in data for n in np.ravel(item)], "int64")  # type: ignore[arg-type]
        pieces = [
            self.op("cast", self.reshape(str(part), -1), dtype="int64") if item is None else self.vector(part)
            for part, item in zip(parts, data, strict=True)
        ]
        joined = pieces[0] if len(pieces) == 1 else self.op("concat", *pieces, axis=0)
        self.pieces[joined] = self.pieces.get(str(parts[0]), []) if len(parts) == 1 else pieces
        return joined

    def elements(self, vector: Var, count: int) -> list[Var]:
        """A vector's `count` elements as vectors of one, each of which depends on no other where that can be seen."""
        if vector in self.constants:
            return [self.vector(n) for n in self.constants[vector].tolist()]
        if len(self.pieces.get(vector, ())) == count:
            return [self.vector(piece) for piece in self.pieces[vector]]
        return [self.op("gather", vector, [index]) for index in range(count)]

    def is_empty(self, vector: Var | None) -> bool:
        return vector is None or (vector in self.constants and not self.constants[vector].size)

    def as_result(self, x: Var) -> Var:
        """`x` as a float, where it is an integer and the op is declared to give a float."""
        given, wanted = self.type(x).dtype, self.result.dtype
        return self.cast(x, wanted) if given and wanted and is_inexact(wanted) and not is_inexact(given) else x

    def scalar_as_declared(self, x: Var) -> Var:
        """Before Paddle 2.5, an op that now gives a scalar gave shape [1]."""
        return self.reshape(x, -1) if self.result.shape == (1,) else x

    def reshape(self, x: Var, *dims: Var | int | Sequence[int]) -> Var:
        """Give `x` the shape that `dims` make when joined. A 0 is a size here, and copies nothing."""
        return self.op("reshape", x, self.vector(*dims), allow_zero=True)

    def dims(self, x: Var, start: int = 0, end: int | None = None) -> Var:
        """The sizes of a range of axes, as a vector."""
        if x in self.ranges and (start, end) == (0, None):
            return self.reshape(self.ranges[x][2], 1)
        return self.op("shape", x, start=start, end=end)

    def dim(self, x: Var, axis: int) -> Var:
        """The size of one axis, as a scalar."""
        return self.reshape(self.dims(x, axis, axis + 1 or None))

    def like(self, number: Var | complex, x: Var) -> Var:
        """A number, or a tensor that holds one, as a scalar with the dtype of `x`."""
        if not isinstance(number, str):
            return self.scalar(number, like=x)
        if number in self.constants:
            return self.scalar(self.constants[number].item(), like=x)
        return self.op("cast_like", self.reshape(number), x)

    def math(self, kind: str, x: Var | complex, y: Var | complex) -> Var:
        """A binary op, of which either side may be a Python number."""
        if not isinstance(x, str):
            x = self.scalar(x, like=str(y))
        return self.op(kind, x, y if isinstance(y, str) else self.scalar(y, like=x))

    def rounded(self, kind: str, x: Var, y: Var) -> Var:
        """A product or quotient whose last bit matters. A compiler would fuse it with a sum, or use a reciprocal."""
        return self.op("cast_like", self.op(kind, self.cast(x, "float64"), self.cast(y, "float64")), x)

    def straight_through(self, value: Var, smooth: Var) -> Var:
        """`value`, with the gradient of `smooth`."""
        return self.op("add", self.op("stop_gradient", value), self.op("sub", smooth, self.op("stop_gradient", smooth)))

    def cast(self, x: Var, dtype: str | None) -> Var:
        if dtype in ("int32", "int64") and x in self.constants and self.constants[x].dtype.kind == "i":
            return self.constant(self.constants[x].astype(dtype))  # Still a constant, for an axis that is read from it.
        return x if dtype is None else self.op("cast", x, dtype=dtype)


def _is_flat(data: np.ndarray | None) -> bool:
    return data is not None and data.ndim == 1
