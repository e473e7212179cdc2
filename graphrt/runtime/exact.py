"""The surroundings of every call into JAX that graphrt makes on its own account."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from graphrt.errors import GraphrtError
from graphrt.extras import jax
from graphrt.forks import claim_jax

P = ParamSpec("P")
R = TypeVar("R")


def exact(function: Callable[P, R]) -> Callable[P, R]:
    """Call `function` with 64-bit types on, for this thread only, and report XLA's failures as graphrt's.

    It runs outside any transform of the caller's, whose tracers would else get into caches.
    """

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
        claim_jax()
        try:
            with jax.enable_x64(True), jax.core.eval_context():
                return function(*args, **kwargs)
        except (jax.errors.UnexpectedTracerError, jax.errors.TracerArrayConversionError) as error:
            raise GraphrtError(
                "An argument is being traced by JAX. Under jit, grad or vmap, use `Model.apply`."
            ) from error
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            raise GraphrtError(f"The program could not be compiled or run with these inputs: {error}") from error

    return scoped
