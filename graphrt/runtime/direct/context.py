"""The Context that ops get under the direct executor: every value is known, and a sub-program is another tape."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphrt.cpu.direct import LATER
from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program
from graphrt.ir.schema import first_passed_on, is_random
from graphrt.kernels.base import Value
from graphrt.runtime.dispatch import site_number

SEED: ContextVar[tuple[Any, ...]] = ContextVar("seed")
"""The data of the run's random key, then the enclosing ops and their steps."""
FOLDER: ContextVar[Path | None] = ContextVar("folder", default=None)


class DirectContext:
    """`operands` are those of `op`, with LATER for each that is not a constant. `bind` makes a tape."""

    mode: Literal["host"] = "host"

    def __init__(self, op: Op, operands: Sequence[Value], bind: Callable[[Program, dict[str, Value]], Any]) -> None:
        self._bind, self._random, self._op = bind, is_random(op), op
        self._passed_on = list(operands[first_passed_on(op) :])
        self._tapes: dict[int, Any] = {}

    @property
    def folder(self) -> Path | None:
        return FOLDER.get()

    def call(self, program: Program, args: Sequence[Value], step: Any = 0) -> Sequence[Value]:
        tape = self._tapes.get(id(program)) or self._bound(program, len(args))
        if not self._random or step is None:
            return tape.run(args)
        token = SEED.set((*SEED.get(), site_number(self._op), step))
        try:
            return tape.run(args)
        finally:
            SEED.reset(token)

    def known(self, value: Value) -> np.ndarray:
        return value

    def key(self) -> np.ndarray:
        return base_key(site_number(self._op))

    def _bound(self, program: Program, count: int) -> Any:
        """A branch is bound when it is first taken, with the weights that it is passed."""
        if count != len(program.arguments):
            raise GraphrtError(f"The sub-program takes {len(program.arguments)} values, but got {count}.")
        pairs = zip(reversed(program.arguments), reversed(self._passed_on), strict=False)
        fixed = {name: value for name, value in pairs if value is not LATER}
        return self._tapes.setdefault(id(program), self._bind(program, fixed))


def base_key(*further: Any) -> np.ndarray:
    from graphrt.kernels.arrays.random import fold_in

    return functools.reduce(fold_in, (*SEED.get(), *further))
