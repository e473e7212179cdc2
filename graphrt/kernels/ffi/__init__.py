"""The native kernels as JAX calls them, through `jax.ffi`, with their backward passes. The optimiser emits these ops.

They are ops of their own so that every key of the public ops stays free for users' kernels. They are never saved.
"""

from graphrt.kernels.ffi import layers, rows  # noqa: F401
