"""How XLA's CPU back end is steered: the options it compiles with, and where it may fuse."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from graphrt.kernels.base import Array
from graphrt.kernels.cpu.fence import fence

MAX_TERMS = 64  # Of an unrolled sum. Longer ones take long to compile.

_NEWEST_CHECKED = (0, 12, 2)  # The options below are known to exist up to this JAX.
_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
_LOOSE = {"dot_general", "conv_general_dilated"}  # XLA turns some convolutions into products.
_OPTIONS: dict[str, Any] = {
    # Without this, XLA removes every `fence` just before it fuses.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # The default order starts every independent branch at once, which takes several times the memory.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # What the YNNPACK library gets: the default, less convolutions, which it often runs on one core.
    _LIBRARY: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
}


def compiler_options(jaxpr: Any = None) -> dict[str, Any]:
    """The `compiler_options` for a CPU executable. They change its speed, and its results only by rounding.

    If every matrix product in `jaxpr` is a `product`, the library may also take a product's neighbours. That is not
    safe for other products: it is slow, its maximum drops NaN, and its casts round where XLA's truncate. It would
    also take a bfloat16 product's widening, and then multiply in float32.
    """
    options = dict(_accepted_options())
    if jaxpr is not None and options == _OPTIONS and not any(map(_must_stay_alone, walk(jaxpr))):
        options[_LIBRARY] = options[_LIBRARY].replace("INDIVIDUAL_", "")
    return options


def _must_stay_alone(eqn: Any) -> bool:
    return eqn.primitive.name in _LOOSE or (is_product(eqn) and eqn.invars[-1].aval.dtype == jnp.bfloat16)


def walk(jaxpr: Any) -> Iterator[Any]:
    """Every equation, nested ones included, but not those inside a `product`."""
    for eqn in jaxpr.eqns:
        yield eqn
        if not is_product(eqn):
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)


def is_product(eqn: Any) -> bool:
    return eqn.params.get("name") == "_fenced_product"


def total(terms: Iterable[Array]) -> Array:
    """A sum that XLA fuses into one vectorised loop, which it does not do for a reduction over a short axis."""
    return functools.reduce(operator.add, terms)


def product(equation: str, a: Array, b: Array, batched: bool = False) -> Array:
    """An einsum between fences, summed in float32. If `b` is bfloat16, `a` is rounded too.

    The library spreads a batch of small products over threads only if an elementwise op follows, so `batched` gives
    it a negation, which the next loop undoes for free.
    """
    y = _fenced_product(equation, a.astype(b.dtype), b, batched)
    return -y if batched else y


@functools.partial(jax.jit, static_argnums=(0, 3))
def _fenced_product(equation: str, a: Array, b: Array, negate: bool) -> Array:
    y = jnp.einsum(equation, fence(a), fence(b), preferred_element_type=np.float32, precision="highest")
    return fence(-y if negate else y)


@functools.cache
def _accepted_options() -> dict[str, Any]:
    return {
        name: value for name, value in _OPTIONS.items() if jax.__version_info__ <= _NEWEST_CHECKED or _accepts(name)
    }


def _accepts(name: str) -> bool:
    try:
        jax.jit(lambda x: fence(x + 1) * x).lower(np.ones(4, np.float32)).compile({name: _OPTIONS[name]})
    except jax.errors.JaxRuntimeError:
        return False
    return True
