"""Have a value stored in memory, row-major, whoever compiles the code.

Else XLA computes a cheap value again inside each of its readers, and fuses a reshape into the loop before it, where
every index then costs a division. With its default options, which a caller's `jax.jit` has, XLA removes a plain
`optimization_barrier` just before it fuses. A call that may not be inlined stays, and copies nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from graphrt.kernels.base import Array

_barriers_kept = ContextVar("barriers_kept", default=False)


def fence(x: Array) -> Array:
    """`x`, stored. So is its gradient."""
    return fence_p.bind(x)


@jax.custom_jvp
def fence_gradient(x: Array) -> Array:
    """`x` as it is. Only its gradient is stored."""
    return x


fence_gradient.defjvp(lambda primals, tangents: (fence_gradient(*primals), fence(*tangents)))


@jax.jit
def _barrier(x: Array) -> Array:
    return lax.optimization_barrier(x)


@contextmanager
def barriers_kept() -> Iterator[None]:
    """Lower code inside this if its compiler options keep barriers. It then saves the time of the calls."""
    token = _barriers_kept.set(True)
    try:
        yield
    finally:
        _barriers_kept.reset(token)


def _stored(x: Array) -> Array:
    x = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
    if _barriers_kept.get():
        return lax.optimization_barrier(x)
    with set_xla_metadata(inlineable="false"):
        return _barrier(x)


def _lower(context: mlir.LoweringRuleContext, x: Any) -> Any:
    """`jax.export` refuses a layout constraint, whose form may change between releases."""
    portable = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(lax.optimization_barrier if portable else _stored, multiple_results=False)(context, x)


fence_p = Primitive("graphrt_fence")
fence_p.def_impl(lambda x: x)
fence_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(fence_p, lambda _, x: [x])
mlir.register_lowering(fence_p, _lower, platform="cpu")
ad.deflinear2(fence_p, lambda cotangent, _: [fence(cotangent)])
batching.primitive_batchers[fence_p] = lambda operands, axes: (fence(*operands), *axes)
