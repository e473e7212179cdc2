"""Shape arithmetic is repeated only when a shape has changed.

The same shape gives the very same array, and the very same operands then give the very same result, down the whole
chain. Each step keeps its last result in one tuple, which threads replace whole.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrt.kernels.base import FOLD_LIMIT, Value


def by_shape(call: Callable[[Value], np.ndarray]) -> Callable[[Value], np.ndarray]:
    last: tuple[Any, Any] = None, None

    def remembered(x: Value) -> np.ndarray:
        nonlocal last
        shape, result = last
        if shape != x.shape:
            result = call(x)
            result.setflags(write=False)
            last = x.shape, result
        return result

    return remembered


def by_identity(call: Callable[..., Any]) -> Callable[..., Any]:
    last: tuple[Any, Any] = (object(),), None

    def remembered(*args: Value) -> Any:
        nonlocal last
        seen, result = last
        if not all(map(operator.is_, args, seen)):
            result = call(*args)
            if isinstance(result, np.ndarray | np.generic) and result.size <= FOLD_LIMIT:
                result = np.asarray(result)
                result.setflags(write=False)
                last = args, result
        return result

    return remembered
