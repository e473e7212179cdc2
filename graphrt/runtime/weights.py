"""A model's parameters on its device, and what was prepared from them."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from graphrt.formats.buffers import frozen_copy, is_frozen
from graphrt.ir import Program
from graphrt.runtime.devices import Device
from graphrt.runtime.inputs import check_params, refuse_unknown, require_mapping, untraced
from graphrt.runtime.lru import LRU
from graphrt.runtime.plan import Plan
from graphrt.runtime.trace import Env

PREPARED_COPIES = 4


class Weights:
    """One set of parameter values. None can be written to, so whatever is derived from them stays right."""

    def __init__(
        self, program: Program, params: Mapping[str, Any], device: Device, previous: "Weights | None" = None
    ) -> None:
        require_mapping(params, "params")
        refuse_unknown("parameter", params, [param.name for param in program.params])
        with jax.enable_x64(True):
            checked = check_params(program.params, params)
        self.values = {name: _immutable(untraced(name, checked[name])) for name in params}
        self._names, self._arrays = list(self.values), list(self.values.values())
        self._donatable = [array for array in self._arrays if isinstance(array, jax.Array)]
        self._device = device
        self._placed: Env = {}
        if previous is not None:
            moved = dict(previous._placed).items()
            self._placed = {name: array for name, array in moved if previous.values[name] is self.values[name]}
        self._prepared: LRU[Any] = LRU(PREPARED_COPIES)

    def holds(self, params: Mapping[str, Any]) -> bool:
        """Whether `params` is still these very arrays, and none has been deleted."""
        same = [*params] == self._names and all(map(operator.is_, params.values(), self._arrays))
        return same and not (self._donatable and any(array.is_deleted() for array in self._donatable))

    def for_plan(self, plan: Plan) -> Any:
        """For a direct plan, its bound program. For a compiled one, what its main program takes besides its inputs:
        call it where x64 is on."""
        return self._prepared.get(plan, self._prepare, plan)

    def _prepare(self, plan: Plan) -> Any:
        if plan.direct:
            return plan.bind(self.values)
        names = [param.name for param in plan.program.params]
        placed = {n: self._placed[n] if n in self._placed else self._device.place(self.values[n]) for n in names}
        prepared = plan.prepare(placed)
        self._placed.update((name, array) for name, array in placed.items() if name in prepared)
        return prepared


def _immutable(array: Any) -> Any:
    return frozen_copy(array) if isinstance(array, np.ndarray) and not is_frozen(array) else array
