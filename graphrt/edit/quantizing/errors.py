"""How far a model's outputs are from the float model's."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.edit.quantizing.stages import Values
from graphrt.edit.quantizing.weights import Weight
from graphrt.errors import GraphrtError
from graphrt.ir import is_float, is_integer
from graphrt.model import Model

_MOST_ELEMENTS = 2**18  # Of a value in one batch. A larger one is thinned out.
_FILL = 1e4  # A number beyond it that stays the same is the fill of a mask.
_SMALL = 0.01  # A channel below this share of the largest is another quantity, as a score is beside a box.
_LEAST_ROWS = 8  # From which the size of a channel can be told.


def watched_values(g: ModelGraph, weights: Sequence[Weight]) -> list[str]:
    """The outputs. One that is a decision, such as a class or a list of boxes, gives way to the floats behind it."""
    uses = {id(node) for weight in weights for node in weight.uses}
    affected, decided = {weight.name for weight in weights}, set[str]()
    for node in g.nodes:
        if affected.isdisjoint(read := node.data_inputs()):
            continue
        affected.update(filter(None, node.outputs))
        chooses = any(is_integer(g.facts[name].dtype or "float32") for name in filter(None, node.outputs))
        if id(node) not in uses and (chooses or not decided.isdisjoint(read)):
            decided.update(node.outputs)
    found, seen, pending = [], set[str](), [output.value for output in reversed(g.outputs)]
    while pending:
        if (name := pending.pop()) in seen or name not in affected or name in g.fixed:
            continue
        seen.add(name)
        node, fact = g.producers[name], g.facts[name]
        is_plain = is_float(fact.dtype or "float32") and name not in decided
        if not fact.holder and (is_plain or node.op.subprograms):
            found.append(name)
        else:
            pending += node.data_inputs()
    return found


class Reference:
    """The float model's watched values, on some batches."""

    def __init__(self, results: Iterable[Values], names: Sequence[str]) -> None:
        self._names = names
        self._wanted = {name: x for name, x in self._gathered(results).items() if len({a.ndim for a in x}) == 1}
        self._parts = {name: list(_small_channels(arrays)) for name, arrays in self._wanted.items()}
        if not self._wanted:
            raise GraphrtError("No output has numbers that depend on the weights, so no error can be measured.")

    @staticmethod
    def of(model: Model, batches: Sequence[Values], names: Sequence[str]) -> "Reference":
        return Reference((model.run(batch, names, seed=0) for batch in batches if names), names)

    def error_of(self, model: Model, batches: Sequence[Values]) -> float:
        return self.error(model.run(batch, self._names, seed=0) for batch in batches)

    def error(self, results: Iterable[Values]) -> float:
        """The root mean square of the differences, as a share of the float values' spread, in the worst value."""
        worst, gathered = 0.0, self._gathered(results)
        for name, arrays in self._wanted.items():
            if [x.shape for x in gathered.get(name, ())] != [x.shape for x in arrays]:
                return math.inf
            found, wanted = _joined(gathered[name]), _joined(arrays)
            counts = np.isfinite(wanted) & ((found != wanted) | (np.abs(wanted) < _FILL))
            for part in (counts, *(counts & small for small in self._parts[name])):
                worst = max(worst, _share(found[part], wanted[part]))
        return worst

    def _gathered(self, results: Iterable[Values]) -> dict[str, list[np.ndarray]]:
        arrays: dict[str, list[np.ndarray]] = {}
        for values in results:
            for name in self._names:
                if isinstance(value := values[name], np.ndarray) and value.dtype.kind != "O":
                    arrays.setdefault(name, []).append(_thinned(value))
        return arrays


def _share(found: np.ndarray, wanted: np.ndarray) -> float:
    """A tenth of the mean counts as spread, so that values that are all alike have some."""
    if np.array_equal(found, wanted):
        return 0.0
    spread = wanted.var() + (0.1 * wanted.mean()) ** 2
    return math.sqrt(np.square(found - wanted).mean() / spread) if spread and np.isfinite(found).all() else math.inf


def _small_channels(arrays: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each axis, the elements in channels that are far smaller than others, if it has any."""
    if all(np.abs(array).max(initial=0) <= 1 for array in arrays):
        return
    for axis in range(arrays[0].ndim):
        if len(sizes := {array.shape[axis] for array in arrays}) > 1 or not (size := sizes.pop()):
            continue
        rows = np.concatenate([np.moveaxis(array, axis, -1).reshape(-1, size) for array in arrays]).astype(np.float64)
        rows = np.abs(rows[np.isfinite(rows).all(1)])
        if len(rows) >= _LEAST_ROWS and (small := (rows.mean(0) < _SMALL * rows.mean(0).max()) & rows.all(0)).any():
            small = small.reshape(-1, *[1] * (arrays[0].ndim - axis - 1))
            yield np.concatenate([np.broadcast_to(small, array.shape).ravel() for array in arrays])


def _thinned(array: np.ndarray) -> np.ndarray:
    if array.size <= _MOST_ELEMENTS:
        return array
    step = -(-array.size // _MOST_ELEMENTS) | 1
    return array[(slice(None),) * int(np.argmax(array.shape)) + (slice(None, None, step),)].copy()


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.astype(np.float64).ravel() for array in arrays])
