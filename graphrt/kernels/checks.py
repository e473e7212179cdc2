"""Checks of data, such as that an index is in range. Compiled code cannot raise, so it returns which one failed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.kernels.arrays import jax, xp
from graphrt.kernels.base import Array


class Checks:
    """The run-time checks of the code being traced. A code is 0, or one more than the index of a failed check."""

    def __init__(self, messages: list[str] | None = None) -> None:
        self.messages: list[str] = [] if messages is None else messages
        self.codes: list[Array] = []
        self.where = ""

    def code(self) -> Array:
        """The first failure, since later ones may only follow from it."""
        codes = xp.stack([xp.zeros((), xp.int32), *self.codes])
        return codes[xp.argmax(codes > 0)]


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
    if isinstance(ok, np.ndarray | np.generic | bool) or not isinstance(ok, jax.core.Tracer):
        if np.count_nonzero(ok := np.asarray(ok)) < ok.size:
            raise GraphrtError(message)
    elif (checks := CHECKS.get()) is not None:
        checks.messages.append(f"{checks.where}: {message}")
        checks.codes.append(xp.where(xp.all(ok), 0, len(checks.messages)).astype(xp.int32))


def with_checks(function: Callable[..., Any]) -> Callable[..., tuple[Any, Array]]:
    """Make `function` return its checks' code too. Needed inside `lax.scan` or `jax.vjp`; pass it to `report` after."""

    def checked(*args: Any) -> tuple[Any, Array]:
        outer = CHECKS.get()
        if outer is None:
            return function(*args), xp.zeros((), xp.int32)
        inner = Checks(outer.messages)
        inner.where = outer.where
        with collecting(inner):
            return function(*args), inner.code()

    return checked


def report(codes: Array) -> None:
    if (checks := CHECKS.get()) is not None and checks.messages:
        checks.codes.append(xp.max(codes, initial=0))
