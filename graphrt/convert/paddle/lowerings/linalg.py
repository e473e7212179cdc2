"""Products of matrices and vectors, linear systems, and diagonals."""

import functools
from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to, eye
from graphrt.convert.paddle.registry import Vars, lowers


@lowers(
    "matmul bmm mv",
    "matmul(X, Y, transpose_x=transpose_X, transpose_y=transpose_Y)",
    "matmul_v2(X, Y, transpose_x=trans_x, transpose_y=trans_y)",
    "bmm",
    "mv(X, Vec)",
)
def matmul(
    s: BlockBuilder,
    x: Var,
    y: Var,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    head_number: Literal[1] = 1,
) -> Var:
    product = s.op("matmul", x, y, transpose_a=transpose_x, transpose_b=transpose_y)
    return product if alpha == 1 else s.op("affine", product, scale=alpha)


@lowers("matmul_with_flatten", "mul")
def mul(s: BlockBuilder, x: Var, y: Var, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Var:
    product = s.op("matmul", s.op("as_matrix", x, axis=x_num_col_dims), s.op("as_matrix", y, axis=y_num_col_dims))
    return s.reshape(product, s.dims(x, 0, x_num_col_dims), s.dims(y, y_num_col_dims))


@lowers("fc", "fc(Input, W, Bias)")
def fc(
    s: BlockBuilder,
    x: Var,
    weight: Var,
    bias: Var | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: Literal["", "relu"] = "",
) -> Var:
    y = mul(s, x, weight, x_num_col_dims=in_num_col_dims)
    y = y if bias is None else s.op("add", y, s.reshape(bias, -1))
    return s.op("relu", y) if activation_type else y


@lowers("linear_v2")
def linear(s: BlockBuilder, x: Var, weight: Var, bias: Var, *, transpose_weight: bool = False) -> Var:
    return s.op("add", s.op("matmul", x, weight, transpose_b=transpose_weight), bias)


@lowers("addmm baddbmm", "addmm(Input, X, Y, alpha=Alpha, beta=Beta)")
def addmm(s: BlockBuilder, addend: Var, x: Var, y: Var, *, beta: float = 1.0, alpha: float = 1.0) -> Var:
    return s.op("add", s.op("affine", addend, scale=beta), matmul(s, x, y, alpha=alpha))


@lowers("dot", "dot")
def dot(s: BlockBuilder, x: Var, y: Var) -> Var:
    return s.op("reduce_sum", s.op("mul", x, y), [-1])


@lowers("einsum", "einsum(Operands)")
def einsum(s: BlockBuilder, operands: Vars, *, equation: str) -> Var:
    return s.op("einsum", *operands, equation=equation)


@lowers("bilinear", "bilinear_tensor_product(X, Y, Weight, Bias)")
def bilinear(s: BlockBuilder, x: Var, y: Var, weight: Var, bias: Var | None = None) -> Var:
    product = s.op("einsum", x, weight, y, equation="bi,oij,bj->bo")
    return product if bias is None else s.op("add", product, bias)


@lowers("cross", "cross(X, Y, axis=dim)")
def cross(s: BlockBuilder, x: Var, y: Var, *, axis: int = 9) -> Var:
    """Axis 9 stands for the first one of size 3."""
    axes = [s.shape(x).index(3) if axis == 9 else axis]
    terms = [s.op("mul", s.op("roll", x, [-n], axes=axes), s.op("roll", y, [n], axes=axes)) for n in (1, -1)]
    return s.op("sub", *terms)


@lowers("inverse", "inverse(Input) -> Output")
def inverse(s: BlockBuilder, x: Var) -> Var:
    return s.op("inverse", x)


def _solved(s: BlockBuilder, matrix: Var, y: Var) -> Var:
    """A product with the inverse, then one correction by what that leaves over, which restores the lost digits."""
    inverted = s.op("inverse", matrix)
    first = s.op("matmul", inverted, y)
    return s.op("add", first, s.op("matmul", inverted, s.op("sub", y, s.op("matmul", matrix, first))))


@lowers("solve", "solve")
def solve(s: BlockBuilder, x: Var, y: Var) -> Var:
    """`y` holds vectors if it has one axis, or the shape of `x` without its last."""
    if s.rank(y) == s.rank(x) - 1 > 1 and None in (*s.shape(x)[:-1], *s.shape(y)):
        are_vectors = all(None in pair or len(set(pair)) == 1 for pair in zip(s.shape(x), s.shape(y), strict=False))
        y = s.reshape(y, s.dims(x, 0, -1)) if are_vectors else y  # An error if the sizes then say otherwise.
    else:
        are_vectors = s.rank(y) == 1 or s.shape(y) == s.shape(x)[:-1]
    if are_vectors:
        return s.op("squeeze", _solved(s, x, s.op("unsqueeze", y, [-1])), [-1])
    return _solved(s, x, y)


def _transposed(s: BlockBuilder, x: Var) -> Var:
    return s.op("move_axis", x, source=-1, destination=-2)


@lowers("triangular_solve", "triangular_solve")
def triangular_solve(
    s: BlockBuilder, x: Var, y: Var, *, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Var:
    matrix = s.op("triangle", x, unitriangular * (1 if upper else -1), upper=upper)
    if unitriangular:
        matrix = s.op("add", matrix, _identity(s, x))
    return _solved(s, _transposed(s, matrix) if transpose else matrix, y)


@lowers("cholesky_solve", "cholesky_solve")
def cholesky_solve(s: BlockBuilder, y: Var, factor: Var, *, upper: bool = False) -> Var:
    halfway = triangular_solve(s, factor, y, upper=upper, transpose=upper)
    return triangular_solve(s, factor, halfway, upper=upper, transpose=not upper)


def _identity(s: BlockBuilder, like: Var) -> Var:
    return eye(s, s.dims(like, -1), s.dims(like, -1), dtype=s.dtype(like))


@lowers("matrix_power", "matrix_power")
def matrix_power(s: BlockBuilder, x: Var, *, n: int) -> Var:
    if n == 0:
        return s.op("expand", _identity(s, x), s.dims(x))
    result = base = x if n > 0 else s.op("inverse", x)
    for bit in f"{abs(n):b}"[1:]:
        result = s.op("matmul", result, result)
        result = s.op("matmul", result, base) if bit == "1" else result
    return result


@lowers("multi_dot", "multi_dot")
def multi_dot(s: BlockBuilder, factors: Vars) -> Var:
    return s.scalar_as_declared(functools.reduce(functools.partial(s.op, "matmul"), factors))


@lowers("det", "determinant(Input)")
def det(s: BlockBuilder, x: Var) -> Var:
    return s.op("det", x)


@lowers("diagonal", "diagonal(Input)")
def diagonal(s: BlockBuilder, x: Var, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Var:
    rank = s.rank(x)
    pair = [axis1 % rank, axis2 % rank]
    rows, columns = max(-offset, 0), max(offset, 0)
    length = s.op("minimum", s.math("sub", s.dim(x, axis1), rows), s.math("sub", s.dim(x, axis2), columns))
    steps = count_to(s, length)
    places = s.op("add", s.op("mul", s.math("add", steps, rows), s.dim(x, axis2)), s.math("add", steps, columns))
    matrices = s.op("transpose", x, perm=[axis for axis in range(rank) if axis not in pair] + pair)
    return s.op("gather", s.op("flatten", matrices, start=-2), places, axis=-1)


@lowers("trace", "trace(Input)")
def trace(s: BlockBuilder, x: Var, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Var:
    return s.op("reduce_sum", diagonal(s, x, offset=offset, axis1=axis1, axis2=axis2), [-1])


@lowers("diag", "diag_v2")
def diag(s: BlockBuilder, x: Var, *, offset: int = 0, padding_value: float = 0.0) -> Var:
    if s.rank(x) == 2:
        return diagonal(s, x, offset=offset)
    by_column = s.op("pad", s.reshape(x, -1), [max(offset, 0), max(-offset, 0)])
    steps = count_to(s, s.dim(by_column, 0))
    on_diagonal = s.op("equal", s.math("add", s.reshape(steps, -1, 1), offset), steps)
    return s.op("where", on_diagonal, by_column, s.like(padding_value, x))


@lowers("", "tril_triu")
def triangle(s: BlockBuilder, x: Var, *, diagonal: int = 0, lower: bool = False) -> Var:
    return s.op("triangle", x, diagonal, upper=not lower)


@lowers("tril")
def tril(s: BlockBuilder, x: Var, *, diagonal: int = 0) -> Var:
    return triangle(s, x, diagonal=diagonal, lower=True)


@lowers("triu")
def triu(s: BlockBuilder, x: Var, *, diagonal: int = 0) -> Var:
    return triangle(s, x, diagonal=diagonal)


@lowers("diag_embed", "diag_embed(Input)")
def diag_embed(s: BlockBuilder, x: Var, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Var:
    by_column = s.op("pad", x, [max(offset, 0), max(-offset, 0)], None, [-1])
    steps, rank = count_to(s, s.dim(by_column, -1)), s.rank(x) + 1
    on_diagonal = s.op("equal", s.math("add", s.reshape(steps, -1, 1), offset), steps)
    matrices = s.op("where", on_diagonal, s.op("unsqueeze", by_column, [-2]), s.like(0, x))
    order = [axis for axis in range(rank) if axis not in (dim1 % rank, dim2 % rank)] + [dim1 % rank, dim2 % rank]
    return s.op("transpose", matrices, perm=[order.index(axis) for axis in range(rank)])


@lowers("fill_diagonal_tensor", "fill_diagonal_tensor")
def fill_diagonal_tensor(s: BlockBuilder, x: Var, y: Var, *, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Var:
    places = s.reshape(count_to(s, s.op("size", x)), s.dims(x))
    s.types[places] = s.type(x)
    chosen = s.reshape(diagonal(s, places, offset=offset, axis1=dim1, axis2=dim2), -1)
    return s.reshape(s.op("scatter_elements", s.reshape(x, -1), chosen, s.reshape(y, -1)), s.dims(x))


@lowers("kron", "kron")
def kron(s: BlockBuilder, x: Var, y: Var) -> Var:
    rank = max(s.rank(x), s.rank(y))
    x, y = (s.op("expand", part, [1] * rank) for part in (x, y))
    spread = [s.op("unsqueeze", part, list(range(first, 2 * rank, 2))) for part, first in ((x, 1), (y, 0))]
    return s.reshape(s.op("mul", *spread), s.op("mul", s.dims(x), s.dims(y)))
