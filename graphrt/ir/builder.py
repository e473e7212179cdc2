"""Write a program op by op."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.dtypes import DTYPES, dtype_name, is_inexact
from graphrt.ir.program import Dim, Input, Op, Output, Param, Program, Tensor, TensorType
from graphrt.ir.verify import verify


class Builder:
    """Collects inputs, parameters, ops and outputs. A value is its name, a plain string.

    `reserved` lists names that will be defined later, so that generated names avoid them.
    """

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.origin = ""  # Recorded on each op that is added: the source's name for the node being lowered.
        self._inputs: list[Input] = []
        self._params: list[Param] = []
        self._ops: list[Op] = []
        self._outputs: list[Output] = []
        self._overrides: list[Input] = []
        self._taken = set(reserved)
        self._count = 0

    def input(
        self,
        name: str,
        shape: Sequence[Dim] | None = None,
        dtype: Any = None,
        *,
        sequence: bool = False,
        optional: bool = False,
    ) -> str:
        """Declare an input. A dim is a size, a name, or None (or -1) for any size."""
        return self._declare(Input(name, _type(shape, dtype, sequence, optional)))

    def param(self, name: str, shape: Sequence[int], dtype: Any, *, trainable: bool = True) -> str:
        """Declare a parameter. Only a float or complex one can be trainable."""
        return self._declare(Param(name, _type(shape, dtype), trainable and is_inexact(dtype)))

    def override(self, name: str, shape: Sequence[Dim] | None = None, dtype: Any = None) -> None:
        """Let callers feed the parameter or constant `name` like an input."""
        self._overrides.append(Input(name, _type(shape, dtype)))

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None) -> str:
        """A tensor that belongs to the program. Without `dtype`, Python numbers are int64 or float64."""
        if dtype is None and isinstance(value, list | tuple) and not value:
            dtype = "int64"
        try:
            array = np.asarray(value, None if dtype is None else DTYPES[dtype_name(dtype)])
        except (ValueError, TypeError, OverflowError) as error:
            raise GraphrtError(f"A constant must be a regular array of numbers that fit its dtype: {error}") from error
        return self.op("constant", value=Tensor.of(array), name=name)

    def scalar(self, value: complex, like: str) -> str:
        """A number with the dtype of the value `like`."""
        return self.op("cast_like", self.constant(value), like)

    def op(self, kind: str, /, *operands: Any, name: Any = None, **attrs: Any) -> str:
        """Add an op with one result. An operand is a value, None where omitted, or data for a constant."""
        self._taken.add(name := name or self.fresh())
        self._add(Op(kind, self._values(operands), (name,), attrs, self.origin))
        return name

    def ops(self, kind: str, /, *operands: Any, outputs: int | Sequence[str], **attrs: Any) -> tuple[str, ...]:
        """Add an op with any number of results. `outputs` is that number, or their names."""
        inputs = self._values(operands)
        names = tuple([self.fresh() for _ in range(outputs)]) if isinstance(outputs, int) else tuple(outputs)
        self._taken.update(names)
        self._add(Op(kind, inputs, names, attrs, self.origin))
        return names

    def output(self, name: str, value: str, shape: Sequence[Dim] | None = None, dtype: Any = None) -> None:
        """Return `value` as `name`. The shape and dtype only inform readers."""
        self._outputs.append(Output(name, value, _type(shape, dtype)))

    def build(self) -> Program:
        """The verified program."""
        verify(program := self._program())
        return program

    def fresh(self) -> str:
        """A name that no value has."""
        while (name := f"%{self._count}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name

    def _values(self, operands: Sequence[Any]) -> list[str]:
        return [item if isinstance(item, str) else "" if item is None else self.constant(item) for item in operands]

    def _declare(self, item: Input | Param) -> str:
        if isinstance(item, Param):
            self._params.append(item)
        else:
            self._inputs.append(item)
        self._taken.add(item.name)
        return item.name

    def _add(self, op: Op) -> None:
        self._ops.append(op)

    def _rename_since(self, mark: int, names: Mapping[str, str]) -> None:
        """Give values other names in the ops from the place `mark` on, as an importer does with a node's results."""
        renamed = names.get
        for place, op in enumerate(self._ops[mark:], mark):
            inputs, outputs = op.inputs, op.outputs
            self._ops[place] = op.rewired(tuple(map(renamed, inputs, inputs)), tuple(map(renamed, outputs, outputs)))
        self._taken.update(names.values())

    def _program(self) -> Program:
        parts = self._inputs, self._params, self._ops, self._outputs, self._overrides
        return Program(*map(tuple, parts))  # type: ignore[arg-type]


def _type(shape: Sequence[Dim] | None, dtype: Any, sequence: bool = False, optional: bool = False) -> TensorType:
    if shape is not None and (isinstance(shape, str) or not isinstance(shape, Iterable)):
        raise GraphrtError(f"A shape is a list of dims, such as ['batch', 3], but got {shape!r}.")
    dims = (
        None if shape is None else tuple(None if n == -1 else int(n) if isinstance(n, np.integer) else n for n in shape)
    )
    return TensorType(dims, None if dtype is None else dtype_name(dtype), sequence, optional)
