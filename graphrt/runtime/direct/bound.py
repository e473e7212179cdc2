"""A program with its weights, as callers meet it: what a run is surrounded with, and what they get back."""

import contextvars
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphrt import native
from graphrt.ir import Program
from graphrt.ir.schema import is_random
from graphrt.kernels.arrays import ON_NUMPY
from graphrt.kernels.base import Value
from graphrt.runtime.devices import to_host
from graphrt.runtime.direct.context import FOLDER, SEED
from graphrt.runtime.direct.tape import Settings, Tape
from graphrt.runtime.inputs import seed_data, untraced

Env = Mapping[str, Value]


def _surroundings() -> contextvars.Context:
    """Bodies use NumPy, which is silent about NaN and takes its memory from the pool. All three are context variables,
    so a run sets them by copying this context, and the caller's stay as they were."""

    def enter() -> None:
        ON_NUMPY.set(True)
        np.seterr(all="ignore")
        native.use_pool()

    context = contextvars.Context()
    context.run(enter)
    return context


class BoundProgram:
    """Several threads may run it at once."""

    def __init__(
        self, program: Program, params: Mapping[str, Any], settings: Settings, shared: dict[str, Any] | None = None
    ) -> None:
        native.warn_if_missing()
        self._context = _surroundings()
        self._inputs = [item.name for item in program.inputs]
        self._outputs = [item.name for item in program.outputs]
        self._random = any(map(is_random, program.ops))
        weights = {param.name: _read_only(param.name, params[param.name]) for param in program.params}
        self._tape = self._context.copy().run(Tape, program, weights, settings, shared)
        weakref.finalize(self, native.trim_pool).atexit = False

    def run(
        self, inputs: Env, seed: int | None, folder: Any, threads: int | None, lent: Env | None = None
    ) -> dict[str, Any]:
        """The outputs for checked `inputs`, as arrays that the caller alone holds.

        `lent` are further inputs, which kernels get as they are, and so may write to.
        """
        return self._context.copy().run(self._run, inputs, seed, folder, threads, lent or {})

    def _run(self, inputs: Env, seed: int | None, folder: Any, threads: int | None, lent: Env) -> dict[str, Any]:
        if self._random:
            SEED.set((seed_data(seed),))
        if folder:
            FOLDER.set(Path(folder))
        native.use_threads(threads or 0)
        results = self._tape.run(
            [lent[name] if name in lent else _read_only(name, inputs[name]) for name in self._inputs]
        )
        given_away: set[int] = set()
        return {name: _own(result, given_away) for name, result in zip(self._outputs, results, strict=True)}


def _read_only(name: str, value: Value) -> Value:
    """A view that no kernel can write to. Views of it cannot be written to either, which is how `_own` tells them."""
    if type(value) is not np.ndarray:
        if value is None or isinstance(value, list):
            return value and [_read_only(name, item) for item in value]
        value = to_host(untraced(name, value))
    view = value.view()
    view.setflags(False)
    return view


def _own(value: Value, given_away: set[int]) -> Value:
    """`value` itself if it is a whole buffer that this run made, and else a copy. The pool gets the buffer back only
    when the caller lets go of it."""
    if type(value) is not np.ndarray:
        if type(value) is dict:
            return value.copy()
        if value is None or isinstance(value, list):
            return None if value is None else [_own(item, given_away) for item in value]
        return np.array(value)
    owner, flags = value if value.base is None else value.base, value.flags
    if flags.writeable and flags.c_contiguous and id(owner) not in given_away and _is_all_of(value, owner):
        given_away.add(id(owner))
        return value
    return native.copy(value)


def _is_all_of(value: np.ndarray, owner: Any) -> bool:
    return owner is value or (type(owner) is np.ndarray and owner.nbytes == value.nbytes and owner.flags.owndata)
