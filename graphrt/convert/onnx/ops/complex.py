"""Complex numbers, which ONNX has no ops for. Inside a model, such a value is a pair of real ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphrt.convert.onnx.ops import Value, Writer, writes
from graphrt.convert.onnx.registry import COMPLEX
from graphrt.errors import GraphrtError

_REAL = {"complex64": "float32", "complex128": "float64"}


def parts(x: Value) -> Sequence[Value]:
    if not x.is_complex:
        return x, x.like(0).expand(x.dims())
    if x.data is not None:
        return x.g.constant(x.data.real), x.g.constant(x.data.imag)
    if not x.parts:
        raise GraphrtError(f"{x.name!r} is {x.dtype}, and ONNX has no ops for that. Give its two parts as reals.")
    return x.parts


@writes("complex")
def write_complex(g: Writer, real: Value, imag: Value) -> Value:
    if real.fixed() is None or real.fixed() != imag.fixed():
        real, imag = real.expand(imag.dims()), imag.expand(real.dims())
    return _pair(real, imag)


def _pair(real: Value, imag: Value) -> Value:
    """No node gives this value. Its readers take its parts, which have one shape."""
    dtype = "complex128" if real.dtype == "float64" else "complex64"
    return real.g.value(replace(real.type, dtype=dtype), parts=(real, imag))


@writes("real", "conj")
def write_unchanged(g: Writer, x: Value) -> Value:
    return x


@writes("imag")
@writes("imag", table=COMPLEX)
def write_imag(g: Writer, x: Value) -> Value:
    return parts(x)[1]


def cast(x: Value, dtype: str) -> Value:
    real, imag = parts(x)
    if dtype in _REAL:
        return _pair(real.cast(_REAL[dtype]), imag.cast(_REAL[dtype]))
    return real.cast(dtype) | imag.cast(dtype) if dtype == "bool" else real.cast(dtype)


@writes("reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose", "move_axis", "expand", table=COMPLEX)
@writes("tile", "concat", "stack", "split", "unstack", "slice", "flip", "roll", "where", table=COMPLEX)
@writes("gather", "gather_elements", "gather_nd", "add", "sub", "neg", "reduce_sum", "reduce_mean", table=COMPLEX)
def write_linear(g: Writer, *operands: Value | None, kind: str, outputs: int, **attrs: Any) -> list[Value]:
    """The same op on each part."""
    sides = ([parts(x)[side] if x and x.is_complex else x for x in operands] for side in (0, 1))
    return list(map(_pair, *(g.ops(kind, *side, outputs=outputs, **attrs) for side in sides)))


@writes("real", "shape", "size", table=COMPLEX)
def write_of_real_part(g: Writer, x: Value, *, kind: str, **attrs: Any) -> Value:
    return g.op(kind, parts(x)[0], **attrs)


@writes("conj", table=COMPLEX)
def write_conj(g: Writer, x: Value) -> Value:
    real, imag = parts(x)
    return _pair(real, -imag)


@writes("abs", table=COMPLEX)
def write_magnitude(g: Writer, x: Value) -> Value:
    """In float64, the squares of a float32 neither overflow nor vanish."""
    real, imag = parts(x)
    return real.like((real.cast("float64") ** 2 + imag.cast("float64") ** 2).apply("sqrt"))


@writes("exp", table=COMPLEX)
def write_exp(g: Writer, x: Value) -> Value:
    real, imag = parts(x)
    return _pair(*(real.apply("exp") * imag.apply(kind) for kind in ("cos", "sin")))


@writes("affine", table=COMPLEX)
def write_affine(g: Writer, x: Value, *, scale: float, shift: float) -> Value:
    real, imag = parts(x)
    return _pair(real.apply("affine", scale=scale, shift=shift), imag.apply("affine", scale=scale))


@writes("mul", "matmul", table=COMPLEX)
def write_product(g: Writer, x: Value, y: Value, *, kind: str, **attrs: Any) -> Value:
    ac, ad, bc, bd = (g.op(kind, left, right, **attrs) for left in parts(x) for right in parts(y))
    return _pair(ac - bd, ad + bc)


@writes("div", table=COMPLEX)
def write_div(g: Writer, x: Value, y: Value, *, axis: int) -> Value:
    length = y.apply("abs")
    real, imag = (part / length / length for part in parts(y))
    return g.op("mul", x, _pair(real, -imag), axis=axis)
