"""A model's parameters on its device, and what was prepared from them."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphrt.extras import is_jax
from graphrt.forks import Lock
from graphrt.formats.buffers import frozen_copy, is_frozen
from graphrt.ir import Program
from graphrt.runtime.devices import MAPPED, Device
from graphrt.runtime.dispatch import Env
from graphrt.runtime.inputs import check_params, refuse_unknown, require_mapping, untraced
from graphrt.runtime.lru import LRU
from graphrt.runtime.plan import Plan


class Weights:
    """One set of parameter values. None can be written to, so whatever is derived from them stays right."""

    def __init__(
        self, program: Program, params: Mapping[str, Any], device: Device, previous: "Weights | None" = None
    ) -> None:
        require_mapping(params, "params")
        refuse_unknown("parameter", params, [param.name for param in program.params])
        checked = check_params(program.params, params)
        self.values = {name: _immutable(untraced(name, checked[name])) for name in params}
        self._names, self._arrays = list(self.values), list(self.values.values())
        self._donatable = [array for array in self._arrays if is_jax(array)]
        self._program, self._device = program, device
        self.changing: Lock = previous.changing if previous else Lock()
        self._placed: Env = {}
        if previous is not None:
            moved = dict(previous._placed).items()
            self._placed = {name: array for name, array in moved if previous.values[name] is self.values[name]}
        self._prepared: LRU[Any] = LRU(None)
        self._shared: dict[str, Any] = {}

    def holds(self, params: Mapping[str, Any]) -> bool:
        """Whether `params` is still these very arrays, and none has been deleted."""
        same = [*params] == self._names and all(map(operator.is_, params.values(), self._arrays))
        return same and not (self._donatable and any(array.is_deleted() for array in self._donatable))

    def succeeded_by(self, params: dict[str, Any]) -> "Weights":
        """The weights that `params` holds now. Call it under `changing`.

        Arrays that could change are copied, and `params` gets the copies, so that a later write fails instead of being
        missed. Another thread may be assigning to it meanwhile, and no such assignment is undone.
        """
        given = dict(params)
        weights = Weights(self._program, given, self._device, self)
        copies = {name: value for name, value in weights.values.items() if value is not given[name]}
        _exchange(params, given, copies)
        for param in self._program.params:  # An array may have been refilled, and assigned again, since it was copied.
            if (name := param.name) in copies:
                now = check_params([param], given)[name]
                if not np.array_equal(_bytes_of(now), _bytes_of(copies[name])):
                    _exchange(params, copies, {name: given[name]})
        return weights

    def for_plan(self, plan: Plan) -> Any:
        """For a direct plan, its bound program. For a compiled one, what its main program takes besides its inputs:
        call it where x64 is on."""
        return self._prepared.get(plan, self._prepare, plan)

    def _prepare(self, plan: Plan) -> Any:
        shared = self._shared if len(self._prepared) else None  # Most models have one plan, and need not pay for it.
        if plan.direct:
            return plan.bind(self.values, shared=shared)
        names = [param.name for param in plan.program.params]
        placed = {n: self._placed[n] if n in self._placed else self._device.place(self.values[n]) for n in names}
        prepared = plan.prepare(placed, shared)
        self._placed.update((name, array) for name, array in placed.items() if name in prepared)
        return prepared


def _immutable(array: Any) -> Any:
    can_change = not is_frozen(array) if isinstance(array, np.ndarray) else MAPPED.get(id(array)) is array
    return frozen_copy(np.asarray(array)) if can_change else array


def _exchange(params: dict[str, Any], expected: Mapping[str, Any], new: dict[str, Any]) -> None:
    """Set each entry of `new` where `params` still has the `expected` object.

    The iterators are lazy and written in C, so no other thread gets the interpreter between a check and its store.
    """
    unchanged = map(operator.is_, map(params.get, new), [expected[name] for name in new])
    params.update(itertools.compress(list(new.items()), unchanged))


def _bytes_of(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
