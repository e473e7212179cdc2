"""Matrix products and determinants."""

from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array
from graphrt.kernels.elementwise.arithmetic import same_dtype
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


@op
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """As numpy.matmul. A transpose swaps the last two dims, and leaves a vector alone."""
    same_dtype(a, b)
    return xp.matmul(a.mT if transpose_a and a.ndim > 1 else a, b.mT if transpose_b and b.ndim > 1 else b)


@op
def einsum(*operands: Array, equation: str) -> Array:
    same_dtype(*operands)
    return xp.astype(xp.einsum(equation.replace(" ", ""), *operands), operands[0].dtype)


@op
def det(x: Array) -> Array:
    return xp.linalg.det(widened(x)).astype(x.dtype)


@op
def inverse(x: Array) -> Array:
    return xp.linalg.inv(widened(x)).astype(x.dtype)
