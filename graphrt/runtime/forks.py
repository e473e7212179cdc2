"""JAX's threads do not survive a fork, and a child that waits for them hangs. So it is told instead."""

import os

from graphrt.errors import GraphrtError

_used, _inherited = False, False


def claim_jax() -> None:
    """Call this before JAX computes anything."""
    global _used
    if _inherited:
        raise GraphrtError(
            "This process was forked after JAX had started, so it cannot compile or run JAX code. Use the direct "
            "executor, or start the process with multiprocessing.get_context('spawn'): a Model can be pickled."
        )
    _used = True


def _after_fork() -> None:
    global _inherited
    _inherited = _used


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
