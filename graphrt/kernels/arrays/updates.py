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
        y[self._index] = values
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
