"""Matrix products, determinants and inverses."""

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.errors import GraphrtError
from graphrt.ir import is_float


@lowers("MatMul")
def read_matmul(node: Node, a: str, b: str) -> str:
    return node.b.op("matmul", a, b)


@writes("matmul")
def write_matmul(g: Writer, a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    from graphrt.convert.onnx.ops.packing import packed_product
    from graphrt.convert.onnx.ops.quantize import without_saturation

    if transpose_b and not transpose_a and (y := packed_product(a, b)):
        return y
    b = without_saturation(a, b)
    if (transpose_a or transpose_b) and a.has_rank(2) and b.has_rank(2) and is_float(a.dtype):
        return g.node("Gemm", a, b, transA=int(transpose_a) or None, transB=int(transpose_b) or None)
    a, b = (x.move_axis(-1, -2) if swap and x.rank > 1 else x for x, swap in ((a, transpose_a), (b, transpose_b)))
    return g.node("MatMul", a, b)


@lowers("Gemm")
def read_gemm(
    node: Node,
    x: str,
    w: str,
    bias: str | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    def scaled(value: str, scale: float) -> str:
        return value if scale == 1 else node.b.op("affine", value, scale=scale)

    y = scaled(node.b.op("matmul", x, w, transpose_a=bool(transA), transpose_b=bool(transB)), alpha)
    return node.b.op("add", y, scaled(bias, beta)) if bias and beta else y


@lowers("GroupedMatMul")
def read_grouped_matmul(
    node: Node, x: str, weights: str, groups: str, bias: str | None = None, *, transB: int = 0
) -> str:
    """Every group's product is computed and the chosen ones kept, which takes far less memory than choosing weights."""
    b = node.b
    products = b.op("einsum", x, weights, equation="mk,gnk->mgn" if transB else "mk,gkn->mgn")
    products = b.op("add", products, bias) if bias else products
    return b.op("gather_nd", products, b.op("unsqueeze", groups, [-1]), batch_dims=1)


@lowers("Einsum")
def read_einsum(node: Node, first: str, *others: str, equation: str) -> str:
    return node.b.op("einsum", first, *others, equation=equation)


@writes("einsum")
def write_einsum(g: Writer, *operands: Value, equation: str) -> Value:
    """Older runtimes take only small letters. Their order is kept, since it orders an implicit result."""
    import string

    equation = equation.replace(" ", "")
    letters = "".join(sorted(filter(str.isalpha, set(equation))))
    if not letters.islower():
        if len(letters) > len(string.ascii_lowercase):
            raise GraphrtError(f"Its equation has {len(letters)} letters, and ONNX's Einsum takes 26.")
        equation = equation.translate(str.maketrans(letters, string.ascii_lowercase[: len(letters)]))
    return g.node("Einsum", *operands, equation=equation)


@lowers("Det")
def read_det(node: Node, x: str) -> str:
    return node.b.op("det", x)


@writes("det")
def write_det(g: Writer, x: Value) -> Value:
    return g.node("Det", x)


@lowers("com.microsoft.Inverse")
def read_inverse(node: Node, x: str) -> str:
    return node.b.op("inverse", x)


@writes("inverse")
def write_inverse(g: Writer, x: Value) -> Value:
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
    y = x.like(g.repeat(size, [g.op("concat", wide, unit, axis=-1)], eliminate)[0].cut(-1, size))
    y.refine(x.type)
    return y
