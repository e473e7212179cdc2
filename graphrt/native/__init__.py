"""The C++ CPU kernels, with their thread pool and their memory pool. They know arrays, not programs.

`kernels` is the best build that this processor can run, or the one named in GRAPHRT_ISA. It is None if the package
was installed without a compiler; the other functions here then do what they can without it.
"""

import functools
import importlib
import os
import warnings
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.native.cores import usable_cores


def _runnable() -> list[str]:
    """The builds that this processor can run, the best first."""
    try:
        return importlib.import_module("graphrt.native._probe").RUNNABLE.split()
    except ModuleNotFoundError:
        return []


def _chosen(runnable: list[str]) -> str:
    wanted = os.environ.get("GRAPHRT_ISA", "").lower() or (*runnable, "none")[0]
    if wanted not in (*runnable, "none") and not (wanted == "wide" and "avx2" in runnable):  # The tests' build.
        raise GraphrtError(f"GRAPHRT_ISA is {wanted!r}, but here it can only be: {', '.join([*runnable, 'none'])}.")
    return wanted


RUNNABLE = _runnable()
ISA = _chosen(RUNNABLE)
THREADS = usable_cores()
kernels: Any = None if ISA == "none" else importlib.import_module(f"graphrt.native._{ISA}")


def _nothing(*_: Any) -> None:
    pass


use_pool = kernels.use_pool if kernels else _nothing
trim_pool = kernels.trim_pool if kernels else _nothing
use_threads = kernels.use_threads if kernels else _nothing
if kernels:
    kernels.set_default_threads(THREADS)


def copy(x: np.ndarray) -> np.ndarray:
    """A row-major copy."""
    return x.copy() if not kernels or (result := kernels.copy(x)) is NotImplemented else result


@functools.cache
def warn_if_missing() -> None:
    if not RUNNABLE:
        warnings.warn(
            "graphrt was installed without its native kernels, so it runs several times slower than it could. "
            "Install a C++20 compiler and Python's headers, and then graphrt again.",
            stacklevel=2,
        )
