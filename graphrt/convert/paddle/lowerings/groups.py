"""Rows that are grouped by image, as the boxes of a batch are.

Paddle 1.x attaches the groups to a tensor, as its LoD, and ops pass them on. `BlockBuilder.counts` does that here.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.shape import owners
from graphrt.convert.paddle.registry import lowers
from graphrt.errors import GraphrtError


def counts_of(s: BlockBuilder, rows: Var, given: Var | None = None) -> Var:
    """How many of `rows` each image has. Where nothing says, there is one image."""
    return given or s.counts.get(rows) or s.cast(s.dims(rows, 0, 1), "int32")


def images_of(s: BlockBuilder, rows: Var, batch: Var, given: Var | None = None) -> Var:
    """The index in `batch` of each row's image. The reshape checks that every image has a count."""
    return owners(s, s.reshape(counts_of(s, rows, given), s.dim(batch, 0)), s.dim(rows, 0))


def grouped(s: BlockBuilder, rows: Var, counts: Var) -> Var:
    s.counts[rows] = counts
    return rows


def by_image(s: BlockBuilder, chosen: Var, images: Var) -> Var:
    """The row indices `chosen`, sorted by their `images`, and otherwise in the same order."""
    return s.op("gather", chosen, s.ops("sort", s.op("gather", images, chosen), outputs=2)[1])


@lowers("", "lod_reset")
def lod_reset(
    s: BlockBuilder, x: Var, y: Var | None = None, *, target_lod: Sequence[int] = (), append: Literal[False] = False
) -> Var:
    """The groups are those of `y`. If it has none, it or `target_lod` lists where they start and end."""
    if y is None:
        counts = s.constant([end - start for start, end in pairwise(target_lod)], "int32")
    elif y in s.counts:
        counts = s.counts[y]
    elif s.dtype(y) == "int32":
        edges = s.reshape(y, -1)
        counts = s.op("sub", s.op("slice", edges, [1], s.dims(edges)), s.op("slice", edges, [0], [-1]))
    else:
        raise GraphrtError("Its input 'Y' has no LoD that graphrt can follow.")
    return grouped(s, s.op("identity", x), counts)


@lowers("", "sequence_expand")
def sequence_expand(s: BlockBuilder, x: Var, y: Var, *, ref_level: Literal[-1, 0] = -1) -> Var:
    """Each row of `x` belongs to an image, and is repeated for each of that image's rows in `y`."""
    if x in s.counts:
        raise GraphrtError("Its input 'X' has a LoD, which is not supported.")
    return s.op("gather", x, images_of(s, y, x))
