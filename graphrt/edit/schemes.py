"""Recognise how a model was quantised."""

from typing import Literal, NamedTuple

from graphrt.ir import Program, is_integer
from graphrt.ir.graph import Graph
from graphrt.ir.node import Node
from graphrt.ir.schema import SIGNATURES


class Scheme(NamedTuple):
    """What to give `quantize` to get a model of the same sort again."""

    kind: Literal["int8", "int4"]
    calibrated: bool  # The activations have stored ranges.

    def __str__(self) -> str:
        return "static int8" if self.calibrated else self.kind


def scheme_of(program: Program) -> Scheme | None:
    """The scheme nearest to that of `program`, or None if it is not quantised."""
    g = Graph(program)
    nodes = g.nodes
    simulated = [found for node in nodes if (found := paddle_steps(g, node))]
    simulated += [(exact, exact) for node in nodes if (exact := paddle_unrounded(g, node))]
    has_codes = any(SIGNATURES[op.kind].quantized for op in program.walk())
    if not (has_codes or simulated or any(scaled_rows(g, node) or scaled_codes(g, node) for node in nodes)):
        return None
    calibrated = any(node.kind == "quantize" and node.inputs[0] not in g.fixed for node in nodes)
    calibrated |= any(rounded not in g.fixed for _, rounded in simulated)
    if not calibrated and any(_is_narrow(g, node) for node in nodes):
        return Scheme("int4", False)
    return Scheme("int8", calibrated)


def _is_narrow(g: Graph, node: Node) -> bool:
    if node.kind == "dequantize":
        dtype = g.facts[node.inputs[0]].dtype or "int8"
        return not dtype.endswith(("int8", "int16", "int32")) and not dtype.startswith("float8")
    if node.kind == "dequantize_gguf":
        return "8" not in node.attrs["format"]
    return node.kind in ("dequantize_packed", "gather_quantized") and node.attr("bits") < 8


def scaled_codes(g: Graph, node: Node) -> tuple[str, ...] | None:
    """The codes and then the factors, if `node` scales a stored int8 matrix that was cast to floats."""
    if (
        node.kind not in ("mul", "div")
        or not g.fixed.issuperset(node.inputs)
        or not (maker := g.producer(node.inputs[0]))
    ):
        return None
    if maker.kind != "cast":
        return (earlier := scaled_codes(g, maker)) and (*earlier, node.inputs[1])
    codes = g.facts[name := maker.inputs[0]]
    is_codes = name in g.weights and codes.dtype == "int8" and len(codes.shape) > 1
    return (name, node.inputs[1]) if is_codes and maker.attrs["dtype"] == "float32" else None


def scaled_rows(g: Graph, node: Node) -> tuple[str, str, str] | None:
    """(codes, scales, indices), if `node` ends a lookup in a table with a scale for each row."""
    if node.kind != "mul" or not (cast := g.producer(node.inputs[0], "cast")):
        return None
    column = g.producer(node.inputs[1], "unsqueeze")  # Of scales that are stored as a vector.
    rows, scales = (
        g.producer(name, "gather") for name in (cast.inputs[0], column.inputs[0] if column else node.inputs[1])
    )
    if not (rows and scales and rows.inputs[1] == scales.inputs[1]) or rows.attr("axis") or scales.attr("axis"):
        return None
    codes, factors = rows.inputs[0], scales.inputs[0]
    if not (g.weights >= {codes, factors} and is_integer(g.facts[codes].dtype) and g.rank(codes) == 2):
        return None
    fits = g.facts[factors].shape == g.facts[codes].shape[:1] + (() if column else (1,))
    return (codes, factors, rows.inputs[1]) if fits else None


def paddle_steps(g: Graph, node: Node) -> tuple[str, str] | None:
    """If `node` ends Paddle's `steps * scale / high`: the steps, and the value that was rounded to them, or ""."""
    if node.kind == "dequantize":  # Paddle's int8 steps are quantised with a scale of 1.
        codes = g.producer(node.inputs[0], "quantize") if g.producer(node.inputs[1], "div") else None
        if not (codes and (unit := g.known(codes.inputs[1])) is not None and unit.tolist() == 1):
            return None
        steps = exact = _source(g, codes.inputs[0])
    else:
        product = g.producer(node.inputs[0], "mul") if node.kind == "div" and node.inputs[1] else None
        cast = g.producer(product.inputs[0], "cast_like") if product else None
        if not (product and cast and cast.inputs[1] == product.inputs[1]):
            return None
        steps, exact = _source(g, cast.inputs[0]), ""
    total = g.producer(steps, "add")
    exact = (total and paddle_unrounded(g, total)) or exact
    if scaling := g.producer(finite.inputs[0] if (finite := g.producer(exact, "clip")) else exact, "mul"):
        return steps, scaling.inputs[1]
    return (steps, "") if steps in g.weights else None


def paddle_unrounded(g: Graph, node: Node) -> str | None:
    """If `node` ends Paddle's rounding to steps, whose gradient passes through: the steps before that rounding."""
    stopped = g.producer(node.inputs[0], "stop_gradient") if node.kind == "add" else None
    clipped = g.producer(stopped.inputs[0], "clip") if stopped else None
    rounded = g.producer(clipped.inputs[0], "round") if clipped else None
    rest = g.producer(node.inputs[1], "sub") if rounded else None
    return rest.inputs[0] if rest and rounded and rest.inputs[0] == rounded.inputs[0] else None


def _source(g: Graph, name: str) -> str:
    while node := g.producer(name, "identity"):
        name = node.inputs[0]
    return name
