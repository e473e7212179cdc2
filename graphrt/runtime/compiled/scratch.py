"""Memory that a CPU executable keeps from one call to the next.

XLA allocates all of an executable's intermediates as one block, on every call. From 32 MB on, glibc maps that block
afresh each time, and the page faults take a sixth of a convolutional network's time. But XLA also keeps intermediates
in the buffers of results that it has not written yet. So such an executable gets a few extra results, each in a donated
buffer that the next call is given again.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from graphrt.kernels.cpu.xla import is_product, walk

Sizes = tuple[int, ...]

_FENCES = ("graphrt_fence", "graphrt_conv")
_RECYCLED = 24 << 20  # What may be left to the allocator.
_LARGEST = 256 << 20
_LIVE = 3  # About so many of a network's largest intermediates exist at a time.
_spare: deque[tuple[Any, list[jax.Array]]] = deque(maxlen=1)  # The last call's buffers, whichever model made it.


def sizes_for(jaxpr: Any) -> Sizes:
    """The buffers, in bytes, that are worth keeping for this function. Only fenced values are surely stored."""
    fenced = (eqn for eqn in walk(jaxpr) if is_product(eqn) or eqn.primitive.name in _FENCES)
    stored = [var.aval for eqn in fenced for var in (eqn.invars[0], *eqn.outvars)]
    largest = max((math.prod(aval.shape) * aval.dtype.itemsize for aval in stored), default=0)
    size = largest + largest // 8  # With room for padding.
    return (size,) * max(0, _LIVE - _RECYCLED // size) if 0 < size <= _LARGEST else ()


def taking_buffers(function: Callable[..., list[Any]]) -> Callable[..., Any]:
    """`function` with the buffers as its first argument and first result. Equal fills would be merged into one."""

    def wrapped(buffers: list[jax.Array], *args: Any) -> Any:
        return [jnp.full_like(buffer, index) for index, buffer in enumerate(buffers)], function(*args)

    wrapped.__name__ = function.__name__
    return wrapped


def supplying_buffers(executable: Any, sizes: Sizes, sharding: Sharding) -> Callable[..., list[Any]]:
    """Undo `taking_buffers`. A thread that finds the buffers in use makes its own."""

    def call(*args: Any) -> list[Any]:
        try:
            key, buffers = _spare.pop()
        except IndexError:
            key = None
        if key != (sizes, sharding):
            buffers = [jax.device_put(np.zeros(size, np.uint8), sharding, may_alias=False) for size in sizes]
        buffers, results = executable(buffers, *args)
        _spare.append(((sizes, sharding), jax.block_until_ready(buffers)))  # Those of a failed call are dropped.
        return results

    return call if sizes else executable
