"""Matrix products, determinants and inverses."""

import string

from graphrt.convert.onnx.writer import flow
from graphrt.convert.onnx.writer.forms.packing import packed_product
from graphrt.convert.onnx.writer.forms.quantize import without_saturation
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.errors import GraphrtError
from graphrt.ir import is_float


@writes("matmul")
def matmul(g: Graph, a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    if transpose_b and not transpose_a and (y := packed_product(a, b)):
        return y
    b = without_saturation(a, b)
    if (transpose_a or transpose_b) and a.has_rank(2) and b.has_rank(2) and is_float(a.dtype):
        return g.node("Gemm", a, b, transA=int(transpose_a) or None, transB=int(transpose_b) or None)
    a, b = (x.move_axis(-1, -2) if swap and x.rank > 1 else x for x, swap in ((a, transpose_a), (b, transpose_b)))
    return g.node("MatMul", a, b)


@writes("einsum")
def einsum(g: Graph, *operands: Value, equation: str) -> Value:
    """Older runtimes take only small letters. Their order is kept, since it orders an implicit result."""
    equation = equation.replace(" ", "")
    letters = "".join(sorted(filter(str.isalpha, set(equation))))
    if not letters.islower():
        if len(letters) > len(string.ascii_lowercase):
            raise GraphrtError(f"Its equation has {len(letters)} letters, and ONNX's Einsum takes 26.")
        equation = equation.translate(str.maketrans(letters, string.ascii_lowercase[: len(letters)]))
    return g.node("Einsum", *operands, equation=equation)


@writes("det")
def det(g: Graph, x: Value) -> Value:
    return g.node("Det", x)


@writes("inverse")
def inverse(g: Graph, x: Value) -> Value:
    """Gauss-Jordan elimination, with the largest pivot of each column."""
    wide, size = x.widened(), x.dim(-1)
    rows = g.count(size).unsqueeze(1)

    def eliminate(k: Value, matrix: Value) -> list[Value]:
        candidates = (rows >= k).choose(matrix.take(k.flat(), -1).apply("abs"), -1)
        best = g.op("argmax", candidates, axis=-2, keepdims=True)
        order = rows.equals(k).choose(best, rows.equals(best).choose(k, rows))
        swapped = g.op("gather_elements", matrix, order.expand(matrix.dims()), axis=-2)
        pivot = swapped.take(k.flat(), -2)
        pivot = pivot / pivot.take(k.flat(), -1)
        return [rows.equals(k).choose(pivot, swapped - swapped.take(k.flat(), -1) * pivot)]

    unit = wide.like(rows.equals(g.count(size))).expand(x.dims())
    y = x.like(flow.repeat(size, [g.op("concat", wide, unit, axis=-1)], eliminate)[0].cut(-1, size))
    y.refine(x.type)
    return y
