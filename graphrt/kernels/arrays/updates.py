"""JAX's `x.at[index]`, on NumPy."""

from typing import Any

import numpy as np


class Place:
    """Part of an array. Each update gives a changed copy of the whole; an index that repeats counts each time."""

    def __init__(self, x: np.ndarray, index: Any = ()) -> None:
        self._x, self._index = x, index

    def __getitem__(self, index: Any) -> "Place":
        return Place(self._x, index)

    def get(self, *, mode: str = "") -> np.ndarray:
        return self._x[self._index]

    def set(self, values: Any, *, mode: str = "") -> np.ndarray:
        y = np.array(self._x, order="C")
        index = self._index if isinstance(self._index, tuple) else (self._index,)
        # NumPy follows its operands' order in memory, but where an index repeats, the last update must win.
        y[tuple(map(_row_major, index))] = _row_major(values)
        return y

    def add(self, values: Any, *, mode: str = "") -> np.ndarray:
        return self._combine(np.add, values)

    def multiply(self, values: Any, *, mode: str = "") -> np.ndarray:
        return self._combine(np.multiply, values)

    def max(self, values: Any, *, mode: str = "") -> np.ndarray:
        return self._combine(np.maximum, values)

    def min(self, values: Any, *, mode: str = "") -> np.ndarray:
        return self._combine(np.minimum, values)

    def _combine(self, ufunc: np.ufunc, values: Any) -> np.ndarray:
        y = np.array(self._x, order="C")
        ufunc.at(y, self._index, np.broadcast_to(np.asarray(values, y.dtype), y[self._index].shape))
        return y


def _row_major(item: Any) -> Any:
    return np.asarray(item, order="C") if isinstance(item, np.ndarray) else item
