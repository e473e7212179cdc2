"""The loops of jax.lax, on NumPy. Their rows and results are arrays or None, in nested tuples and lists."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrt.kernels.arrays.basics import stack

__all__ = ["fori_loop", "map", "scan", "while_loop"]


def fori_loop(start: int, end: int, step: Callable[[int, Any], Any], state: Any) -> Any:
    for i in range(start, end):
        state = step(i, state)
    return state


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    while goes_on(state):
        state = step(state)
    return state


def scan(step: Callable[[Any, Any], Any], state: Any, rows: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    lengths = _lengths(rows)
    if len(lengths) != 1:
        raise ValueError(f"The scanned arrays must have one length, but have {sorted(lengths)}.")
    (length,) = lengths
    if not length:  # One step on zeros shows the shapes of the results.
        result = step(state, _each(lambda x: np.zeros(x.shape[1:], x.dtype), rows))[1]
        return state, _each(lambda y: np.empty((0, *y.shape), y.dtype), result)
    results = [None] * length
    for i in reversed(range(length)) if reverse else range(length):
        state, results[i] = step(state, _each(lambda x: x[i], rows))  # noqa: B023
    return state, _stacked(results)


def map(function: Callable[[Any], Any], rows: Any) -> Any:
    return scan(lambda _, row: (None, function(row)), None, rows)[1]


def _lengths(tree: Any) -> set[int]:
    if isinstance(tree, tuple | list):
        return set().union(*(_lengths(item) for item in tree))
    return set() if tree is None else {len(tree)}


def _each(function: Callable[[np.ndarray], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        return [_each(function, item) for item in tree]
    return None if tree is None else function(tree)


def _stacked(trees: Sequence[Any]) -> Any:
    if isinstance(trees[0], tuple | list):
        return [_stacked(column) for column in zip(*trees, strict=True)]
    return None if trees[0] is None else stack(trees)
