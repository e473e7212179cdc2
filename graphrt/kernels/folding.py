"""Compute an op on constants at once, with its body on NumPy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from graphrt.ir.facts import fact_of
from graphrt.ir.inference import results_of
from graphrt.ir.schema import SIGNATURES
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.base import Value
from graphrt.kernels.table import KERNELS, Key


def surely_small(kind: str, args: Sequence[Value], attrs: Mapping[str, Any], limit: int) -> bool:
    """Whether the op's type rule shows that no result has more than `limit` elements."""
    facts = list(map(fact_of, args, SIGNATURES[kind].roles(len(args))))
    shapes = [fact.shape for fact in results_of(kind, attrs, facts)] or [None]
    return all(dims is not None and all(type(n) is int for n in dims) and math.prod(dims) <= limit for dims in shapes)


def fold(kind: str, args: Sequence[Value], attrs: Mapping[str, Any]) -> Any:
    """For an op that `folds`. `attrs` has its defaults too."""
    with on_numpy():
        return KERNELS[kind][Key()](args, attrs)
