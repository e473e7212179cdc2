"""What decoding loops need: sequences that are written by position, and beam search's way back."""

import jax.numpy as jnp
from jax import lax

from graphrt.errors import GraphrtError
from graphrt.kernels.base import Array, Context, NeedsValue, Static, Value
from graphrt.kernels.index import in_range
from graphrt.kernels.table import op


@op
def sequence_put(ctx: Context, items: Value, item: Array, position: Array) -> list[Array]:
    """Replace the item at `position`, or append one if that is the length."""
    if (known := ctx.known(position)) is None:
        raise NeedsValue("The position in the sequence depends on data.")
    if not 0 <= (index := int(known.item())) <= len(items):
        raise GraphrtError(f"Position {index} is out of range for a sequence of {len(items)}.")
    return [*items[:index], item, *items[index + 1 :]]


@op
def sequence_slice(items: Value, start: Static, end: Static, step: Static | None = None) -> list[Array]:
    return items[start.item() : end.item() : 1 if step is None else step.item()]


@op
def trace_beams(ids: Array, parents: Array) -> Array:
    """The tokens of each final beam, found by following `parents` back. All are [steps, batch, beams]."""

    def step(beams: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, earlier = (jnp.take_along_axis(part, beams, axis=1) for part in row)
        return earlier, tokens

    last = jnp.broadcast_to(jnp.arange(ids.shape[2], dtype=parents.dtype), ids.shape[1:])
    return lax.scan(step, last, (ids, in_range(parents, ids.shape[2])), reverse=True)[1]
