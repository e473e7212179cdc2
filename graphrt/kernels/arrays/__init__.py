"""The array functions that op bodies are written with: JAX's, or the same on NumPy while `ON_NUMPY` is set.

`xp`, `lax`, `nn` and `rng` stand for jax.numpy, jax.lax, jax.nn and jax.random. The modules of this package hold
the NumPy forms, as far as the bodies use them. On NumPy a body never writes to an operand, and may return a view,
and JAX is never imported: `jax` from here imports it at its first use.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.extras import jax as jax
from graphrt.kernels.arrays.updates import Place

ON_NUMPY: ContextVar[bool] = ContextVar("on_numpy", default=False)
"""Whether bodies get and give NumPy arrays. Whoever sets it also silences NumPy's floating-point warnings."""


@contextmanager
def on_numpy() -> Iterator[None]:
    token = ON_NUMPY.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        ON_NUMPY.reset(token)


def _namespace(in_jax: str, in_numpy: list[str], otherwise: Any = None) -> Any:
    """An object with the attributes of jax.`in_jax`, or with those that `in_numpy` export and `otherwise` has."""
    is_set = ON_NUMPY.get

    @functools.cache
    def ours(name: str) -> Any:
        modules = (import_module(f"{__name__}.{module}") for module in in_numpy)
        return getattr(next((module for module in modules if name in module.__all__), otherwise), name)

    def first_use(self: Any, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def find(_: Any) -> Any:
            return ours(name) if is_set() else getattr(getattr(jax, in_jax), name)

        setattr(type(self), name, property(find))
        return find(self)

    return type(in_jax, (), {"__getattr__": first_use})()


if TYPE_CHECKING:
    import jax.lax as lax
    import jax.nn as nn
    import jax.numpy as xp
    import jax.random as rng
else:
    xp = _namespace("numpy", ["basics"], np)
    lax = _namespace("lax", ["primitives", "loops", "special", "windows"])
    nn = _namespace("nn", ["activations"])
    rng = _namespace("random", ["random"])


def at(x: Any) -> Any:
    """`x.at`, for updates that give a new array. On NumPy the indices must be in range, whatever the `mode`."""
    return Place(x) if ON_NUMPY.get() else x.at


def vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap` over the first axis of every argument."""
    return (lambda *args: lax.map(lambda row: function(*row), args)) if ON_NUMPY.get() else jax.vmap(function)


def on_accelerators(function: Callable[[], Any], on_cpu: Any) -> Any:
    """The choice is made when the program is compiled, and XLA drops whatever only the other side needs."""
    return jax.lax.platform_dependent(cpu=lambda: on_cpu, default=function)


def transformed(transform: Callable[[Any], Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that applies `transform`, such as a jit or a custom derivative, only on JAX."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for_jax = functools.cache(lambda: transform(function))
        return functools.wraps(function)(lambda *args: function(*args) if ON_NUMPY.get() else for_jax()(*args))

    return decorate


def with_slopes(*slopes: Callable[..., Any] | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that gives a function one `slope(tangent, result, *operands)` for each operand, or None for 0."""

    def differentiable(function: Callable[..., Any]) -> Any:
        custom = jax.custom_jvp(function)
        custom.defjvps(*slopes)
        return custom

    return transformed(differentiable)
