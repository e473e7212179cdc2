"""How XLA's CPU back end is steered: the options it compiles with, and where it may fuse."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax

from graphrt.kernels.base import Array

MAX_TERMS = 64  # Of an unrolled sum. Longer ones take long to compile.

_OPTIONS = {
    # Without this, XLA removes every `fence` just before it fuses.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # The default order starts every independent branch at once, which takes several times the memory.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Use AVX-512 where there is one: exp and erf get a third faster.
    "xla_cpu_prefer_vector_width": 512,
    # The default list without convolutions, which YNNPACK often runs on one core and Eigen does not.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT,LIBRARY_FUSION_TYPE_REDUCE",
}


def compiler_options() -> dict[str, Any]:
    """The `compiler_options` for a CPU executable. They change its speed, and what it computes only by rounding."""
    return dict(_OPTIONS)


def fence(x: Array) -> Array:
    """Have `x` stored in memory, in this shape.

    Else XLA computes a cheap value again inside each of its readers, and fuses a reshape into the loop before it,
    where every index then costs a division.
    """
    return lax.optimization_barrier(x)


def total(terms: Iterable[Array]) -> Array:
    """A sum that XLA fuses into one vectorised loop, which it does not do for a reduction over a short axis."""
    return functools.reduce(operator.add, terms)


def dot(x: Array, w: Array) -> Array:
    """`x` [..., k] times `w` [k, n]. With bfloat16 weights, `x` is rounded too, and the sums stay float32."""
    rows = fence(x.astype(w.dtype)).reshape(-1, w.shape[0])
    return fence(jnp.matmul(rows, w, preferred_element_type=x.dtype)).reshape(*x.shape[:-1], w.shape[1])
