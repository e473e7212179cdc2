"""What a kernel is written with: the annotations that give each operand its role, and its context."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, TypeAlias

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Program

if TYPE_CHECKING:
    import jax

    Array: TypeAlias = jax.Array
    """An ordinary operand. It is a NumPy array while `ON_NUMPY` is set."""
    DType: TypeAlias = str
else:
    Array, DType = type("Array", (), {}), Literal[tuple(DTYPES)]
Value: TypeAlias = Any
"""An operand that may also be a sequence (a list of arrays) or an empty optional (None)."""
Static: TypeAlias = Annotated[np.ndarray, "static"]
"""A small operand that decides a shape. The kernel gets its value, and is compiled once for each value."""
Host: TypeAlias = Annotated[np.ndarray, "host"]
"""An operand whose data decides a shape. The kernel gets the data, and runs between compiled segments."""
Shaped: TypeAlias = Annotated[Any, "shaped"]
"""An operand of which the kernel reads only the shape and dtype, or the length."""

Ints: TypeAlias = tuple[int, ...]
Layout: TypeAlias = Literal["nchw", "nhwc"]
"""Channels first or channels last, for any number of spatial dims."""


FOLD_LIMIT = 1 << 16
"""The most elements that an operand or a result may have for the op to be folded on the host."""


class NeedsValue(GraphrtError):
    """A kernel needs data that tracing does not have. The runtime ends the segment and runs the op from the host."""


class Context(Protocol):
    """What the runtime offers to an op whose first parameter has this annotation."""

    @property
    def mode(self) -> Literal["segment", "host", "apply"]:
        """Being compiled by graphrt, being run between segments, or being traced by the caller."""

    @property
    def folder(self) -> Path | None:
        """Where file ops may read and write."""

    def call(self, program: Program, args: Sequence[Value], step: Any = 0) -> list[Value]:
        """Run a sub-program. Each `step` draws other random numbers; None draws those of the calling program."""

    def known(self, value: Value) -> np.ndarray | None:
        """The data of `value`, or None while it is being traced."""

    def key(self) -> Array:
        """A random key for this op, in this run."""
