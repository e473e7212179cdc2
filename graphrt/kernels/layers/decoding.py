"""The best paths through a search."""

from graphrt.ir.facts import Fact, like_first
from graphrt.ir.lanes import rows
from graphrt.kernels.arrays import lax, xp
from graphrt.kernels.base import Array
from graphrt.kernels.operands import dtype_for
from graphrt.kernels.table import op
from graphrt.kernels.tensors.index import in_range


@op(types=like_first)
def trace_beams(ids: Array, parents: Array) -> Array:
    """The tokens of each final beam, found by following `parents` back. All are [steps, batch, beams]."""

    def step(beams: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, earlier = (xp.take_along_axis(part, beams, axis=1) for part in row)
        return earlier, tokens

    last = xp.broadcast_to(xp.arange(ids.shape[2], dtype=parents.dtype), ids.shape[1:])
    return lax.scan(step, last, (ids, in_range(parents, ids.shape[2])), reverse=True)[1]


def _viterbi_type(emissions: Fact) -> tuple[Fact, Fact]:
    return Fact(emissions.dtype, (emissions.dim(0),)), Fact("int64", (emissions.dim(0), emissions.dim(1)))


@op(types=_viterbi_type, batch=rows(0, 2))
def viterbi(emissions: Array, transitions: Array, lengths: Array, *, bounded: bool = False) -> tuple[Array, Array]:
    """Each sequence's best score, and its int64 tags, which are 0 past its length. `emissions` is [batch, steps, tags].

    With `bounded`, the last row of `transitions` scores the first tag, and the row before it the last tag.
    """
    tags = xp.arange(emissions.shape[2], dtype=dtype_for("int64"))
    live = xp.arange(emissions.shape[1])[:, None, None] < lengths[:, None]

    def forward(best: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        (emitted, is_live), totals = row, best[:, :, None] + transitions
        return xp.where(is_live, totals.max(1) + emitted, best), xp.where(is_live, totals.argmax(1), tags)

    first = emissions[:, 0] + (transitions[-1] if bounded else 0)
    best, earlier = lax.scan(forward, first, (emissions.swapaxes(0, 1)[1:], live[1:]))
    best += transitions[-2] if bounded else 0
    parents = xp.concatenate([xp.zeros((1, *best.shape), tags.dtype), earlier])
    paths = xp.where(live, trace_beams(xp.broadcast_to(tags, parents.shape), parents), 0)
    return best.max(1), xp.take_along_axis(paths, best.argmax(1)[None, :, None], axis=2)[..., 0].T
