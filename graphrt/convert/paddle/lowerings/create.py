"""Ops that make tensors: constants, ranges, masks and random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import DType, Ints, Vars, lowers
from graphrt.ir import DTYPES, is_inexact

_MAX_STORED = 64  # A filled tensor up to this size is a constant, which later lowerings can read.


def count_to(s: BlockBuilder, stop: Var) -> Var:
    """0, 1, ... below the int64 `stop`."""
    return s.op("range", 0, stop, 1)


def _stored(values: Any, dtype: str) -> np.ndarray:
    """Numbers from the file as `dtype`. A double near an integer dtype's limit may lie just beyond it."""
    array = np.array(values)
    if array.dtype.kind == "f" and DTYPES[dtype].kind in "iu":
        limits = np.iinfo(DTYPES[dtype])
        whole = [int(max(limits.min, min(n, limits.max))) for n in array.ravel().tolist()]
        return np.array(whole, DTYPES[dtype]).reshape(array.shape)
    with np.errstate(over="ignore"):
        return array.astype(DTYPES[dtype])


def _fill(s: BlockBuilder, shape: Var, value: Var, dtype: str) -> Var:
    if value not in s.constants:
        return s.op("expand", s.cast(s.reshape(value), dtype), shape)
    scalar = _stored(s.constants[value].item(), dtype)
    if shape in s.constants and math.prod(dims := s.ints(shape, "shape")) <= _MAX_STORED:
        return s.constant(np.full(dims, scalar))
    return s.op("expand", scalar, shape)


@lowers("full", "fill_constant(ShapeTensor|ShapeTensorList|shape, ValueTensor|str_value|value)")
def full(s: BlockBuilder, shape: Ints, value: Var, *, dtype: DType = "float32") -> Var:
    return _fill(s, shape, value, dtype or "float32")


@lowers("full_with_tensor")
def full_with_tensor(s: BlockBuilder, value: Var, shape: Ints, *, dtype: DType = "float32") -> Var:
    return full(s, shape, value, dtype=dtype)


@lowers("empty", "empty(ShapeTensor|ShapeTensorList|shape)")
def empty(s: BlockBuilder, shape: Ints, *, dtype: DType = "float32") -> Var:
    return full(s, shape, s.constant(0), dtype=dtype)


@lowers("full_like empty_like fill", "fill_any_like(X, value)", "fill_zeros_like(X)", "fill_zeros_like2(X)")
def full_like(s: BlockBuilder, x: Var, value: Var | None = None, *, dtype: DType = None) -> Var:
    return _fill(s, s.dims(x), value or s.constant(0), dtype or s.dtype(x))


@lowers("full_batch_size_like", "fill_constant_batch_size_like(Input, str_value|value)")
def full_batch_size_like(
    s: BlockBuilder,
    x: Var,
    value: Var,
    *,
    shape: Sequence[int],
    dtype: DType = "float32",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Var:
    dims = s.vector(shape[:output_dim_idx], s.dim(x, input_dim_idx), shape[output_dim_idx + 1 :])
    return full(s, dims, value, dtype=dtype)


@lowers("full_int_array")
def full_int_array(s: BlockBuilder, *, value: Sequence[int], dtype: DType = "int64") -> Var:
    return s.constant(list(value), dtype)


def listed_values(*choices: Sequence[Any]) -> Sequence[Any]:
    """Older legacy ops have one attribute for each dtype, of which one is filled."""
    return next((values for values in choices if len(values)), ())


@lowers("assign_value", "assign_value()")
def assign_value(
    s: BlockBuilder,
    output: Var | None = None,
    *,
    shape: Sequence[int],
    dtype: DType,
    values: Sequence[Any] = (),
    bool_values: Sequence[int] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
    fp32_values: Sequence[float] = (),
    fp64_values: Sequence[float] = (),
) -> Var:
    data = listed_values(values, bool_values, int32_values, int64_values, fp32_values, fp64_values)
    return s.constant(_stored(data, dtype or "float32").reshape(shape))


@lowers("arange", "range(Start, End, Step)")
def arange(s: BlockBuilder, start: Var, end: Var, step: Var, *, dtype: DType = None) -> Var:
    """`for i in range(n)` is exported as a loop over a range. Read by formula, its length decides no shape."""
    result = s.cast(s.op("range", start, end, step), dtype)
    is_whole = {s.type(start).dtype, s.type(end).dtype, s.type(step).dtype, s.result.dtype} <= {"int32", "int64"}
    is_fixed = start in s.constants and end in s.constants
    if is_whole and not is_fixed and step in s.constants and s.constants[step].all():
        first, stop, stride = (s.cast(s.reshape(bound), "int64") for bound in (start, end, step))
        length = s.math("maximum", s.op("neg", s.op("floor_div", s.op("sub", first, stop), stride)), 0)
        s.ranges[result] = first, stride, length
    return result


@lowers("linspace", "linspace(Start, Stop, Num)")
def linspace(s: BlockBuilder, start: Var, stop: Var, number: Var, *, dtype: DType = "float32") -> Var:
    dtype = dtype or "float32"
    real = dtype if dtype == "float32" else "float64" if not is_inexact(dtype) or dtype == "float64" else "float32"
    start, stop = (s.cast(s.cast(s.reshape(bound), dtype), real) for bound in (start, stop))
    count = s.reshape(s.vector(number))
    steps, gaps = s.cast(count_to(s, count), real), s.cast(s.math("maximum", s.math("sub", count, 1), 1), real)
    line = s.op("add", start, s.op("mul", steps, s.op("div", s.op("sub", stop, start), gaps)))
    return s.cast(s.op("where", s.op("equal", steps, gaps), stop, line), dtype)


@lowers("logspace", "logspace(Start, Stop, Num, Base)")
def logspace(s: BlockBuilder, start: Var, stop: Var, number: Var, base: Var, *, dtype: DType = "float32") -> Var:
    start, stop, base = (s.cast(s.cast(s.reshape(part), dtype), "float64") for part in (start, stop, base))
    return s.cast(s.op("pow", base, linspace(s, start, stop, number, dtype="float64")), dtype)


@lowers(
    "tril_indices triu_indices",
    "tril_indices() -> out",
    "triu_indices() -> out",
    renames={"row": "rows", "col": "cols"},
)
def triangle_indices(s: BlockBuilder, *, rows: int, cols: int, offset: int = 0, dtype: DType = "int64") -> Var:
    inside = s.op("triangle", s.op("expand", True, [rows, cols]), offset, upper=s.node.type == "triu_indices")
    return s.cast(s.op("nonzero", inside), dtype)


@lowers("eye", "eye(num_rows, num_columns)")
def eye(s: BlockBuilder, num_rows: Ints, num_columns: Ints, *, dtype: DType = "float32") -> Var:
    columns = s.op("where", s.math("less", num_columns, 0), num_rows, num_columns)
    return s.cast(s.op("equal", s.reshape(count_to(s, num_rows), num_rows, 1), count_to(s, columns)), dtype)


@lowers("meshgrid", "meshgrid")
def meshgrid(s: BlockBuilder, lines: Vars) -> list[Var]:
    shape = s.vector(*(s.op("size", line) for line in lines))
    return [s.op("expand", s.reshape(line, -1, [1] * (len(lines) - 1 - i)), shape) for i, line in enumerate(lines)]


@lowers("one_hot", "one_hot_v2(X, depth_tensor|depth)")
def one_hot(
    s: BlockBuilder, x: Var, num_classes: Var, *, dtype: DType = "float32", allow_out_of_range: bool = False
) -> Var:
    if allow_out_of_range:
        return s.cast(s.op("equal", s.op("unsqueeze", s.cast(x, "int64"), [-1]), count_to(s, num_classes)), dtype)
    return s.cast(s.op("one_hot", s.op("gather", count_to(s, num_classes), x), num_classes), dtype)  # Checks `x`.


@lowers("sequence_mask", "sequence_mask(X, MaxLenTensor|maxlen) -> Y")
def sequence_mask(s: BlockBuilder, x: Var, max_len: Var, *, out_dtype: DType) -> Var:
    length = s.op("reduce_max", x) if max_len in s.constants and s.constants[max_len].item() < 0 else max_len
    return s.cast(s.op("less", s.op("cast_like", count_to(s, length), x), s.op("unsqueeze", x, [-1])), out_dtype)


@lowers("uniform", "uniform_random(ShapeTensor|ShapeTensorList|shape, min, max)")
def uniform(
    s: BlockBuilder, shape: Ints, min: Var, max: Var, *, dtype: DType = "float32", diag_val: float = 1.0
) -> Var:
    """`diag_val` has an effect only with `diag_num`, which is refused."""
    unit = s.op("random_uniform", shape, dtype=dtype or "float32")
    low, high = s.like(min, unit), s.like(max, unit)
    return s.op("add", low, s.op("mul", unit, s.op("sub", high, low)))


@lowers("gaussian", "gaussian_random(ShapeTensor|ShapeTensorList|shape)")
def gaussian(s: BlockBuilder, shape: Ints, *, mean: float = 0.0, std: float = 1.0, dtype: DType = "float32") -> Var:
    return s.op("random_normal", shape, mean=mean, scale=std, dtype=dtype or "float32")


@lowers("randint", "randint(ShapeTensor|ShapeTensorList|shape)")
def randint(s: BlockBuilder, shape: Ints, *, low: int, high: int, dtype: DType = "int64") -> Var:
    offsets = s.cast(s.op("random_uniform", shape, high=float(high - low)), dtype)
    return s.math("add", s.math("minimum", offsets, high - low - 1), low)


@lowers("randperm", "randperm()")
def randperm(s: BlockBuilder, *, n: int, dtype: DType = "int64") -> Var:
    return s.cast(s.ops("sort", s.op("random_uniform", [n], dtype="float64"), outputs=2)[1], dtype)


@lowers("exponential", "exponential", renames={"lambda": "lam"})
def exponential(s: BlockBuilder, x: Var, *, lam: float = 1.0) -> Var:
    return s.math("div", s.op("log1p", s.op("neg", s.op("random_uniform", s.dims(x), dtype=s.dtype(x)))), -lam)


@lowers("bernoulli", "bernoulli")
def bernoulli(s: BlockBuilder, x: Var) -> Var:
    return s.op("cast_like", s.op("less", s.op("random_uniform", s.dims(x), dtype=s.dtype(x)), x), x)


@lowers("multinomial", "multinomial(X, num_samples)")
def multinomial(s: BlockBuilder, weights: Var, num_samples: Var, *, replacement: bool = False) -> Var:
    if replacement:
        return s.op("random_categorical", s.op("log", weights), count=s.number(num_samples, "number of samples"))
    # Each class waits for an exponential time at its own rate, and the first to arrive are drawn.
    waits = s.op("neg", s.op("log", s.op("random_uniform", s.dims(weights), low=1e-30)))
    return s.ops("top_k", s.op("div", s.cast(weights, "float32"), waits), num_samples, outputs=2)[1]


@lowers("range_v2")
def closed_range(s: BlockBuilder, start: Var, end: Var, step: Var, *, dtype: DType = None) -> Var:
    """`end` is included."""
    steps = s.cast(s.op("floor_div", s.op("sub", end, start), step), "int64")
    return s.cast(
        s.op("add", start, s.op("mul", s.op("cast_like", count_to(s, s.math("add", steps, 1)), step), step)), dtype
    )
