"""Tree ensembles."""

import functools
from typing import Any

import numpy as np

from graphrt import native
from graphrt.cpu.direct.binding import UNSUITABLE, Call, Operand
from graphrt.kernels.arrays import xp
from graphrt.kernels.table import native_kernel

_AGGREGATES = {"sum": 0, "mean": 0, "min": 1, "max": 2}


def packed(forest: Any, real: np.dtype, aggregate: str) -> Any:
    """The C++ forest, for rows of the dtype `real`."""
    forest = forest._replace(thresholds=forest.thresholds.astype(real), leaves=forest.leaves.astype(real, copy=False))
    kind = native.kernels.Forest64 if real == np.float64 else native.kernels.Forest32
    return kind(*forest[:-1], len(forest.bias), _AGGREGATES[aggregate])


@native_kernel("tree_ensemble", "any")
def tree_ensemble(_: Operand, *, aggregate: str, dtype: str | None, **tables: Any) -> Call:
    from graphrt.kernels.classical.trees import Forest, finished, working_dtype

    forest = Forest.of(tables)

    @functools.cache
    def kernel_for(real: np.dtype) -> Call:
        try:
            return packed(forest, real, aggregate).run
        except UNSUITABLE:
            return lambda _: NotImplemented

    def call(x: Any) -> Any:
        real = working_dtype(forest, x)
        if (total := kernel_for(real)(xp.astype(x, real))) is NotImplemented:
            return total
        return xp.astype(finished(forest, total, aggregate), np.dtype(dtype or x.dtype))

    return call
