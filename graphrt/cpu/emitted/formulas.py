"""An elementwise op of one operand joins a native chain without C++ of its own: its body is traced into steps."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from graphrt import native
from graphrt.ir.schema import SIGNATURES
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.table import KERNELS, Key

_UNARY = {"negative": "neg", "absolute": "abs"} | {
    name: name for name in ("square", "sqrt", "reciprocal", "exp", "tanh")
}
_BINARY = {  # The step for the operands in this order, and in the other.
    **{name: (name, name) for name in ("add", "maximum", "minimum")},
    "multiply": ("mul", "mul"),
    "subtract": ("sub", "sub_from"),
    "divide": ("div", "div_into"),
    "greater": ("is_above", "is_below"),
    "less": ("is_below", "is_above"),
    "greater_equal": ("is_at_least", "is_at_most"),
    "less_equal": ("is_at_most", "is_at_least"),
}


def formula_of(kind: str, attrs: Mapping[str, Any]) -> int | None:
    """The number of the native formula for the op on float32, or None if its body needs more than the steps offer."""
    signature = SIGNATURES[kind]
    fits = signature.builtin and signature.elementwise and len(signature.operands) == 1
    if not (native.kernels and fits) or signature.converts or signature.jax_only:
        return None
    return _traced(KERNELS[kind][Key()].function, tuple({**signature.defaults, **attrs}.items()))


@functools.cache
def _traced(body: Any, attrs: tuple[tuple[str, Any], ...]) -> int | None:
    terms: list[tuple[str, float, int, int]] = []
    try:
        with on_numpy():
            result = body(_Traced(terms, np.float32), **dict(attrs))
    except (TypeError, AttributeError):
        return None
    if not (isinstance(result, _Traced) and result.dtype == np.float32):
        return None
    return native.kernels.add_formula(terms[: result.place])


class _Traced(NDArrayOperatorsMixin):
    """Stands for the result of the last of `terms`, or for the operand while there are none. It has no shape."""

    def __init__(self, terms: list[tuple[str, float, int, int]], dtype: Any) -> None:
        self.terms, self.place, self.dtype = terms, len(terms), np.dtype(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None) -> Any:
        name, (x, y) = ufunc.__name__, (*operands, 0)[:2]
        if method != "__call__" or not (_is_float(x) and _is_float(y)):
            return NotImplemented
        if name in _UNARY:
            return self._then(_UNARY[name], 0)
        if name == "power" and type(y) in (int, float) and y in (2, 3):
            return x * x if y == 2 else x * x * x
        if name not in _BINARY:
            return NotImplemented
        return self._then(_BINARY[name][0], y) if x is self else self._then(_BINARY[name][1], x)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.clip and not kwargs:
            return args[0].clip(*args[1:])
        if function is not np.where or args[0] is not self or not all(map(_is_float, args[1:])):
            return NotImplemented
        return self._then("where_set", args[1])._then("bits_or", self._then("where_clear", args[2]))

    def __bool__(self) -> bool:
        raise TypeError("The body looks at its operand's data.")

    def astype(self, dtype: Any) -> "_Traced":
        if self.dtype != dtype:
            raise TypeError("A formula computes in float32 alone.")
        return self

    def clip(self: Any, low: Any, high: Any) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def _then(self, step: str, other: Any) -> "_Traced":
        is_traced = isinstance(other, _Traced)
        self.terms.append((step, 0 if is_traced else float(other), self.place, other.place if is_traced else -1))
        return _Traced(self.terms, bool if step.startswith("is_") else np.float32)


def _is_float(value: Any) -> bool:
    return value.dtype == np.float32 if isinstance(value, _Traced) else isinstance(value, int | float | np.floating)
