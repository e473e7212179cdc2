"""Matrix products and determinants."""

from collections.abc import Iterator

from graphrt.ir.facts import Fact, Shape, broadcast, common_dtype, like_first
from graphrt.ir.lanes import Lane, apart, broadcasting
from graphrt.ir.sizes import Size, stretched
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array
from graphrt.kernels.elementwise.arithmetic import same_dtype
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


def matmul_type(a: Fact, b: Fact, *, transpose_a: bool = False, transpose_b: bool = False) -> Fact:
    dtype = a.dtype or b.dtype
    if not a.shape or not b.shape:
        return Fact(dtype)
    rows = (a.shape[-2 + transpose_a],) if len(a.shape) > 1 else ()
    columns = (b.shape[-1 - transpose_b],) if len(b.shape) > 1 else ()
    return Fact(dtype, broadcast(a.shape[:-2], b.shape[:-2]) + rows + columns)


def matmul_lanes(a: Fact, b: Fact, *, transpose_a: bool = False, transpose_b: bool = False) -> list[Lane]:
    """The stacks' axes, the rows of `a`, and the columns of `b`."""
    lanes = broadcasting({0: a.shape[:-2], 1: b.shape[:-2]})
    for place, x, axis in ((0, a, -2 + transpose_a), (1, b, -1 - transpose_b)):
        if len(x.shape) > 1:
            lanes.append(Lane({place: len(x.shape) + axis}, len(lanes)))
    return lanes


@op(continuous=True, product=True, types=matmul_type, batch=matmul_lanes)
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """As numpy.matmul. A transpose swaps the last two dims, and leaves a vector alone."""
    same_dtype(a, b)
    return xp.matmul(a.mT if transpose_a and a.ndim > 1 else a, b.mT if transpose_b and b.ndim > 1 else b)


def _einsum_type(*operands: Fact, equation: str) -> Fact:
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Size] = {}
    batch: Shape = ()
    for term, x in zip(left.split(","), operands, strict=True):
        before, dots, after = term.partition(".")
        end = len(x.shape or ()) - len(after)
        dims = (None,) * len(before + after) if x.shape is None else x.shape[: len(before)] + x.shape[end:]
        for letter, n in zip(before + after, dims, strict=True):
            sizes[letter] = stretched(sizes.get(letter, 1), n)
        if dots:
            batch = broadcast(batch, x.shape and x.shape[len(before) : end])
    if not arrow:
        right = "." + "".join(sorted(letter for letter in sizes if left.count(letter) == 1))
    if "." in right and batch is None:
        return Fact(common_dtype(operands))
    return Fact(common_dtype(operands), tuple(n for c in right for n in (batch if c == "." else [sizes[c]])))


def _einsum_lanes(*operands: Fact, equation: str) -> Iterator[Lane]:
    left, _, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    for axis, letter in enumerate(right if "." not in equation else ""):
        if all(term.count(letter) <= 1 for term in terms):
            yield Lane({at: term.index(letter) for at, term in enumerate(terms) if letter in term}, axis)


@op(continuous=True, product=True, types=_einsum_type, batch=_einsum_lanes)
def einsum(*operands: Array, equation: str) -> Array:
    same_dtype(*operands)
    return xp.astype(xp.einsum(equation.replace(" ", ""), *operands), operands[0].dtype)


@op(types=lambda x: Fact(x.dtype, x.shape and x.shape[:-2]), batch=lambda x: apart(x, [-2, -1]))
def det(x: Array) -> Array:
    return xp.linalg.det(widened(x)).astype(x.dtype)


@op(types=like_first, batch=lambda x: apart(x, [-2, -1]))
def inverse(x: Array) -> Array:
    return xp.linalg.inv(widened(x)).astype(x.dtype)
