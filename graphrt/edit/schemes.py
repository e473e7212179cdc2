"""Recognise how a model was quantised."""

from typing import Literal, NamedTuple

from graphrt.ir import Op, Program, is_integer
from graphrt.passes.flow import Flow

QUANTIZED_OPS = frozenset(
    {"quantize", "dequantize", "dynamic_quantize", "integer_matmul", "integer_conv"}
    | {"dequantize_packed", "dequantize_gguf", "gather_quantized"}
)


class Scheme(NamedTuple):
    """What to give `quantize` to get a model of the same sort again."""

    kind: Literal["int8", "int4"]
    calibrated: bool  # The activations have stored ranges, so `quantize` needs calibration batches.

    def __str__(self) -> str:
        return "int4" if self.kind == "int4" else "static int8" if self.calibrated else "dynamic int8"


def scheme_of(program: Program) -> Scheme | None:
    """The scheme nearest to that of `program`, or None if it is not quantised."""
    flow = Flow(program)
    ops = [op for op in program.walk() if op.kind in QUANTIZED_OPS]
    simulated = [found for op in program.ops if (found := paddle_steps(flow, op))]
    simulated += [(exact, exact) for op in program.ops if (exact := paddle_unrounded(flow, op))]
    if not (ops or simulated or any(scaled_rows(flow, op) for op in program.ops)):
        return None
    calibrated = any(op.kind == "quantize" and op.inputs[0] not in flow.fixed for op in ops)
    calibrated |= any(rounded and rounded not in flow.fixed for _, rounded in simulated)
    if not calibrated and any(_is_narrow(flow, op) for op in ops):
        return Scheme("int4", False)
    return Scheme("int8", calibrated)


def _is_narrow(flow: Flow, op: Op) -> bool:
    if op.kind == "dequantize":
        dtype = flow.types[op.inputs[0]].dtype or "int8"
        return not dtype.endswith(("int8", "int16", "int32")) and not dtype.startswith("float8")
    if op.kind == "dequantize_gguf":
        return "8" not in op.attrs["format"]
    return op.kind in ("dequantize_packed", "gather_quantized") and op.attrs.get("bits", 4) < 8


def scaled_rows(flow: Flow, op: Op) -> tuple[str, str, str] | None:
    """(codes, scales, indices), if `op` ends a lookup in a table with a scale for each row, as `quantize` writes it."""
    if op.kind != "mul":
        return None
    cast, column = flow.producer(op.inputs[0], "cast"), flow.producer(op.inputs[1], "unsqueeze")
    rows, scales = (flow.producer(item.inputs[0], "gather") if item else None for item in (cast, column))
    if not (rows and scales and rows.inputs[1] == scales.inputs[1]) or any(g.attrs.get("axis") for g in (rows, scales)):
        return None
    codes, factors = (flow.params.get(gather.inputs[0]) for gather in (rows, scales))
    if codes and factors and is_integer(codes.type.dtype) and (codes.type.shape or ())[:-1] == factors.type.shape:
        return codes.name, factors.name, rows.inputs[1]
    return None


def paddle_steps(flow: Flow, op: Op) -> tuple[str, str] | None:
    """If `op` ends Paddle's `steps * scale / high`: the steps, and the value that was rounded to them, or ""."""
    if op.kind == "dequantize":  # Paddle's int8 steps are quantised with a scale of 1.
        codes = flow.producer(op.inputs[0], "quantize") if flow.producer(op.inputs[1], "div") else None
        if not (codes and (unit := flow.constant(codes.inputs[1])) is not None and unit.tolist() == 1):
            return None
        steps = exact = _source(flow, codes.inputs[0])
    else:
        product = flow.producer(op.inputs[0], "mul") if op.kind == "div" and op.inputs[1] else None
        cast = flow.producer(product.inputs[0], "cast_like") if product else None
        if not (product and cast and cast.inputs[1] == product.inputs[1]):
            return None
        steps, exact = _source(flow, cast.inputs[0]), ""
    total = flow.producer(steps, "add")
    exact = (total and paddle_unrounded(flow, total)) or exact
    if scaling := flow.producer(finite.inputs[0] if (finite := flow.producer(exact, "clip")) else exact, "mul"):
        return steps, scaling.inputs[1]
    return (steps, "") if steps in flow.params else None


def paddle_unrounded(flow: Flow, op: Op) -> str | None:
    """If `op` ends Paddle's rounding to steps, whose gradient passes through: the steps before that rounding."""
    stopped = flow.producer(op.inputs[0], "stop_gradient") if op.kind == "add" else None
    clipped = flow.producer(stopped.inputs[0], "clip") if stopped else None
    rounded = flow.producer(clipped.inputs[0], "round") if clipped else None
    rest = flow.producer(op.inputs[1], "sub") if rounded else None
    return rest.inputs[0] if rest and rounded and rest.inputs[0] == rounded.inputs[0] else None


def _source(flow: Flow, name: str) -> str:
    while op := flow.producer(name, "identity"):
        name = op.inputs[0]
    return name
