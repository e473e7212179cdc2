"""A while loop with a reverse mode, for use under the caller's jit, where no host can count the steps."""

from collections.abc import Callable
from typing import Any

from graphrt.ir import is_inexact
from graphrt.kernels.arrays import jax, xp
from graphrt.kernels.base import Array

Leaves = list[Any]


def reversible_while(step: Callable[..., Any], limit: Array, first: Array, state: Any, captures: Any) -> Any:
    """Repeat `keep_going, state = step(i, state, captures)` while `keep_going` holds and i < limit.

    The backward pass has nowhere to store an unknown number of states, so it computes each one again from the first:
    n steps cost n * n / 2 in reverse, in constant memory.
    """
    state_leaves, state_tree = jax.tree.flatten(state)
    leaves, tree = jax.tree.flatten(captures)
    traced = [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves]  # Constants stay foldable.

    def flat_step(i: Array, state: Leaves, traced: Leaves) -> tuple[Array, Leaves]:
        keep_going, result = step(
            i, jax.tree.unflatten(state_tree, state), jax.tree.unflatten(tree, _merge(traced, leaves))
        )
        return keep_going, jax.tree.leaves(result)

    def forward(limit: Array, first: Array, state: Leaves, traced: Leaves) -> tuple[Leaves, Any]:
        count, _, last = jax.lax.while_loop(
            lambda carry: carry[1] & (carry[0] < limit),
            lambda carry: (carry[0] + 1, *flat_step(carry[0], carry[2], traced)),
            (xp.zeros((), int), first, state),
        )
        return last, (count, state, traced)

    def backward(saved: Any, cotangents: Leaves) -> tuple[Any, ...]:
        count, state, traced = saved

        def pull_back(k: Array, carry: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            i = count - 1 - k
            before = jax.lax.fori_loop(xp.zeros_like(i), i, lambda j, s: flat_step(j, s, traced)[1], state)

            def float_step(floats: Leaves, float_captures: Leaves) -> Leaves:
                return _floats(flat_step(i, _merge(floats, before), _merge(float_captures, traced))[1])

            to_state, to_captures = jax.vjp(float_step, _floats(before), _floats(traced))[1](carry[0])
            return to_state, jax.tree.map(xp.add, carry[1], to_captures)

        start = _floats(cotangents), jax.tree.map(xp.zeros_like, _floats(traced))
        return None, None, *jax.lax.fori_loop(xp.zeros_like(count), count, pull_back, start)

    run = jax.custom_vjp(lambda *args: forward(*args)[0])
    run.defvjp(forward, backward)
    return jax.tree.unflatten(state_tree, run(limit, first, state_leaves, traced))


def _floats(leaves: Leaves) -> Leaves:
    return [x if x is not None and x.dtype != jax.dtypes.float0 and is_inexact(x.dtype) else None for x in leaves]


def _merge(some: Leaves, others: Leaves) -> Leaves:
    return [other if leaf is None else leaf for leaf, other in zip(some, others, strict=True)]
