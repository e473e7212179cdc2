"""The array functions that op bodies are written with: JAX's, or the same on NumPy while `ON_NUMPY` is set.

`xp`, `lax`, `nn` and `rng` stand for jax.numpy, jax.lax, jax.nn and jax.random. The modules of this package hold
the NumPy forms, as far as the bodies use them. On NumPy a body never writes to an operand, and may return a view.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from graphrt.kernels.arrays import activations, basics, loops, primitives, random, special, updates, windows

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


def _namespace(in_jax: ModuleType, in_numpy: list[ModuleType], otherwise: ModuleType | None = None) -> Any:
    """An object with the attributes of `in_jax`, or with those that `in_numpy` export and `otherwise` has."""
    ours = {name: getattr(module, name) for module in in_numpy for name in module.__all__}
    is_set = ON_NUMPY.get

    def switch(name: str) -> property:
        theirs = getattr(in_jax, name)
        mine = ours[name] if name in ours else getattr(otherwise, name)
        return property(lambda _: mine if is_set() else theirs)

    shared = vars(otherwise).keys() & vars(in_jax).keys() if otherwise else set()
    return type(in_jax.__name__, (), {name: switch(name) for name in shared | ours.keys() if name[0] != "_"})()


if TYPE_CHECKING:
    import jax.lax as lax
    import jax.nn as nn
    import jax.numpy as xp
    import jax.random as rng
else:
    xp = _namespace(jax.numpy, [basics], np)
    lax = _namespace(jax.lax, [primitives, loops, special, windows])
    nn = _namespace(jax.nn, [activations])
    rng = _namespace(jax.random, [random])


def at(x: Any) -> Any:
    """`x.at`, for updates that give a new array. On NumPy the indices must be in range, whatever the `mode`."""
    return updates.Place(x) if ON_NUMPY.get() else x.at


def vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap` over the first axis of every argument."""
    return (lambda *args: loops.map(lambda row: function(*row), args)) if ON_NUMPY.get() else jax.vmap(function)


def transformed(transform: Callable[[Any], Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that applies `transform`, such as a jit or a custom derivative, only on JAX."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for_jax = transform(function)
        return functools.wraps(function)(lambda *args: function(*args) if ON_NUMPY.get() else for_jax(*args))

    return decorate


def with_slopes(*slopes: Callable[..., Any] | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that gives a function one `slope(tangent, result, *operands)` for each operand, or None for 0."""

    def differentiable(function: Callable[..., Any]) -> Any:
        custom = jax.custom_jvp(function)
        custom.defjvps(*slopes)
        return custom

    return transformed(differentiable)
