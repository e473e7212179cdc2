"""Activations that were written out as arithmetic."""

import math
from functools import partial
from typing import Any

from graphrt.ir.graph import Graph, Node
from graphrt.passes.fusion.patterns import Call, Value, close_to, fusion, number, rewrite

x = Value("x")
erf, exp, log, tanh = (partial(Call, kind) for kind in ("erf", "exp", "log", "tanh"))


@fusion("gelu", x * (erf(x / math.sqrt(2)) + 1) * 0.5)
def gelu(g: Graph, x: str) -> str:
    return g.op("gelu", x)


_CUBIC = (x + 0.044715 * x**3) * math.sqrt(2 / math.pi) | x * (1 + 0.044715 * x**2) * math.sqrt(2 / math.pi)


@fusion("gelu", x * (tanh(_CUBIC) + 1) * 0.5)
def tanh_gelu(g: Graph, x: str) -> str:
    return g.op("gelu", x, approximate=True)


@fusion("silu", x * Call("sigmoid", x))
def silu(g: Graph, x: str) -> str:
    return g.op("silu", x)


@fusion("mish", x * tanh(Call("softplus", x) | log(exp(x) + 1)))
def mish(g: Graph, x: str) -> str:
    return g.op("mish", x)


def _from_zero(g: Graph, clip: Node) -> dict[str, Any] | None:
    if len(clip.inputs) < 3 or "" in clip.inputs:
        return None
    low, high = (g.number(bound, clip.inputs[0]) for bound in clip.inputs[1:])
    return {"high": high} if low == 0 and high is not None and 0 < high < math.inf else None


_RAMP = Call("clip", number("slope") * x + number("shift"), details=_from_zero) * number("scale")


@fusion("hard_swish", x * _RAMP)
def hard_swish(g: Graph, x: str, slope: float, shift: float, high: float, scale: float) -> str | None:
    if not close_to(high * scale, 1, g.facts[x].dtype):
        return None
    return g.op("hard_swish", x, alpha=slope / high, beta=shift / high)


@fusion("hard_sigmoid", _RAMP)
def hard_sigmoid(g: Graph, x: str, slope: float, shift: float, high: float, scale: float) -> str | None:
    if not close_to(high * scale, 1, g.facts[x].dtype):
        return None
    return g.op("hard_sigmoid", x, alpha=slope / high, beta=shift / high)


@fusion("hard_swish", x * Call("hard_sigmoid", x, details=lambda g, node: {"line": node.attrs}))
def gated_by_hard_sigmoid(g: Graph, x: str, line: dict[str, float]) -> str:
    return g.op("hard_swish", x, **{"alpha": 0.2, **line})


@rewrite("", "pow")
def square(g: Graph, node: Node) -> str | None:
    base, exponent = node.inputs
    is_square = g.number(exponent, base, any_dtype=True) == 2 and g.broadcasts_plainly(node)
    return g.op("mul", base, base) if is_square else None


FUSIONS = (gelu, tanh_gelu, silu, mish, hard_swish, hard_sigmoid, gated_by_hard_sigmoid, square)
