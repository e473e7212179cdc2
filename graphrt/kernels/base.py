"""What a kernel is written with: the annotations that give each operand its role, and a few helpers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Program, dtype_name, is_float
from graphrt.ir.strings import holds_text
from graphrt.kernels.arrays import ON_NUMPY

Array: TypeAlias = jax.Array
"""An ordinary operand. It is a NumPy array while `ON_NUMPY` is set."""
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
if TYPE_CHECKING:
    DType: TypeAlias = str
else:
    DType = Literal[tuple(DTYPES)]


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


def dtype_for(name: Any) -> np.dtype:
    """The dtype to compute `name` in. With the caller's x64 flag off, JAX narrows integers, and floats are refused."""
    dtype = DTYPES[dtype_name(name)]
    if dtype.itemsize < 8 or ON_NUMPY.get() or jax.enable_x64.value:
        return dtype
    if dtype in (np.float64, np.complex128):
        raise GraphrtError(
            f"The program computes in {dtype}, but JAX's 64-bit mode is off. "
            "Call `apply` inside `with jax.enable_x64():`, or use `run`, which is always exact."
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def on_device(value: Value) -> Value:
    """`value` with each NumPy array in it as a JAX array. Where x64 is off, integers are narrowed only if they fit."""
    if ON_NUMPY.get():
        return value
    if isinstance(value, list | tuple):
        return type(value)(on_device(item) for item in value)
    if holds_text(value):
        raise NeedsValue("Strings and dicts stay on the host.")
    if not isinstance(value, np.ndarray | np.generic):
        return value
    narrowed = value.astype(dtype_for(value.dtype), copy=False)
    if narrowed.dtype != value.dtype and not np.array_equal(narrowed, value):
        raise GraphrtError(
            f"The {value.dtype} value {np.extract(narrowed != value, value)[0]} does not fit {narrowed.dtype}, "
            "and JAX's 64-bit mode is off. Call `apply` inside `with jax.enable_x64():`, "
            "or use `run`, which is always exact."
        )
    return jnp.asarray(narrowed)


def ints(value: np.ndarray) -> list[int]:
    """A Static operand as a flat list of Python integers."""
    listed = value.tolist() if value.ndim == 1 else value.ravel().tolist()
    return listed if value.dtype.kind == "i" else [int(n) for n in listed]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphrtError(f"Axis {axis} is out of range for a tensor of rank {rank}.")
    return axis % rank


def widened(x: Array) -> Array:
    """`x` as float32 if it is a narrower float. Sums and exponentials overflow or lose too much in 16 bits."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 and is_float(x.dtype) else x


class Checks:
    """The run-time checks of the code being traced. A code is 0, or one more than the index of a failed check."""

    def __init__(self, messages: list[str] | None = None) -> None:
        self.messages: list[str] = [] if messages is None else messages
        self.codes: list[Array] = []
        self.where = ""

    def code(self) -> Array:
        """The first failure, since later ones may only follow from it."""
        codes = jnp.stack([jnp.zeros((), jnp.int32), *self.codes])
        return codes[jnp.argmax(codes > 0)]


CHECKS: ContextVar[Checks | None] = ContextVar("checks", default=None)


@contextmanager
def collecting(checks: Checks | None) -> Iterator[None]:
    token = CHECKS.set(checks)
    try:
        yield
    finally:
        CHECKS.reset(token)


def require(ok: Any, message: str) -> None:
    """Fail the run unless all of `ok` is true. Under the caller's transforms nothing can be raised, so nothing is."""
    if not isinstance(ok, jax.core.Tracer):
        if np.count_nonzero(ok := np.asarray(ok)) < ok.size:
            raise GraphrtError(message)
    elif (checks := CHECKS.get()) is not None:
        checks.messages.append(f"{checks.where}: {message}")
        checks.codes.append(jnp.where(jnp.all(ok), 0, len(checks.messages)).astype(jnp.int32))


def with_checks(function: Callable[..., Any]) -> Callable[..., tuple[Any, Array]]:
    """Make `function` return its checks' code too. Needed inside `lax.scan` or `jax.vjp`; pass it to `report` after."""

    def checked(*args: Any) -> tuple[Any, Array]:
        outer = CHECKS.get()
        if outer is None:
            return function(*args), jnp.zeros((), jnp.int32)
        inner = Checks(outer.messages)
        inner.where = outer.where
        with collecting(inner):
            return function(*args), inner.code()

    return checked


def report(codes: Array) -> None:
    if (checks := CHECKS.get()) is not None and checks.messages:
        checks.codes.append(jnp.max(codes, initial=0))
