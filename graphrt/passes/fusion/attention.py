"""Attention, from its last product back: matmul(softmax(matmul(q, k) * scale + mask), v).

Exporters scale the scores, the queries or both operands, and before or after the heads are split. So this is found
step by step, and not by one formula.
"""

import functools
from typing import Any, NamedTuple

from graphrt.ir.dtypes import HALVES
from graphrt.ir.graph import Graph, Node
from graphrt.passes.fusion.patterns import rewrite

_MOST_STEPS = 6  # Of scaling and reshaping, between an operand and its product.


class _Scores(NamedTuple):
    product: Node
    scale: float
    factors: tuple[Node, ...]  # Multiplications and divisions by one number that is known only in a run.
    terms: tuple[tuple[str, float], ...] = ()  # What is added, such as a mask or relative positions, with its factor.


@rewrite("attention", "matmul", needs=["softmax"])
def attention(g: Graph, node: Node) -> str | None:
    return _attention(g, node) if g.facts[node.outputs[0]].dtype == "float32" else None


@rewrite("attention", "matmul", needs=["softmax"])
def half_attention(g: Graph, node: Node) -> str | None:
    """Off the CPU, where 16-bit floats are not widened. The fused op keeps its scores in float32."""
    return _attention(g, node) if g.facts[node.outputs[0]].dtype in HALVES else None


def _attention(g: Graph, node: Node) -> str | None:
    (weights, v), dtype = node.inputs, g.facts[node.outputs[0]].dtype
    if node.attr("transpose_a"):
        return None
    cleaned = _before_zeroing_nan(g, weights)
    softmax = g.producer(cleaned, "softmax") if cleaned else g.sole(weights, "softmax")
    rank = softmax and g.rank(softmax.inputs[0])
    if not softmax or not rank or softmax.attr("axis") not in (-1, rank - 1):
        return None
    scores, mask, attrs = _masked_scores(g, softmax.inputs[0])
    if scores is None or scores.product.attr("transpose_a"):
        return None
    q, k = scores.product.inputs
    operands = [g.facts[name] for name in (q, k, v)]
    if any(len(x.shape or ()) < 2 or x.dtype != dtype for x in operands) or not g.weights.isdisjoint((k, v)):
        return None  # A product with a weight is faster packed.
    (q, q_scale), (k, k_scale) = _unscaled(g, q), _unscaled(g, k)
    for factor in scores.factors:
        q = g.op(factor.kind, q, g.op("reshape", factor.inputs[1], g.constant([])))
    k, v = (_swapped(g, x) if op.attr("transpose_b") else x for x, op in ((k, scores.product), (v, node)))
    if not 1e-12 < (scale := scores.scale * q_scale * k_scale) < 1e12:
        return None
    return g.op("_attention", q, k, v, mask, scale=scale, **attrs, **({"zero_nan": True} if cleaned else {}))


def _before_zeroing_nan(g: Graph, name: str) -> str | None:
    """The p of where(isnan(p), 0, p), if nothing else reads it."""
    if not (where := g.sole(name, "where")):
        return None
    condition, zero, p = where.inputs
    test = g.sole(condition, "isnan")
    return p if test and test.inputs[0] == p and len(g.readers[p]) == 2 and g.number(zero, p) == 0 else None


def _masked_scores(g: Graph, name: str) -> tuple[_Scores | None, str, dict[str, Any]]:
    """The scores under a softmax, their mask, and the attributes that say how it applies."""
    if scores := _biased_scores(g, name):
        widens = len(scores.terms) > 1 and g.facts[name].dtype in HALVES  # Their sum could overflow.
        wide = ((g.op("cast", term, dtype="float32") if widens else term, factor) for term, factor in scores.terms)
        terms = (term if factor == 1 else g.op("affine", term, scale=factor) for term, factor in wide)
        return scores, functools.reduce(functools.partial(g.op, "add"), terms) if scores.terms else "", {}
    if where := g.sole(name, "where"):
        condition, *choices = where.inputs
        for kept, fill in (choices, choices[::-1]):
            if (g.number(fill, kept) or 0) < 0 and (scores := _scores(g, kept)):
                zero = g.constant(0, g.facts[name].dtype)
                return (
                    scores,
                    g.op("where", condition, *(zero if x == kept else x for x in choices)),
                    {"replaces": True},
                )
    return None, "", {}


def _biased_scores(g: Graph, name: str, steps: int = _MOST_STEPS) -> _Scores | None:
    """Scores to which terms are added, before or after they are scaled."""
    if (scores := _scores(g, name)) or not steps or not (node := g.sole(name)):
        return scores
    if step := _scaling(g, node):
        scores = _biased_scores(g, step[0], steps - 1)
        terms = tuple((term, factor * step[1]) for term, factor in scores.terms) if scores else ()
        return scores and scores._replace(scale=scores.scale * step[1], terms=terms)
    for first, term in (node.inputs, node.inputs[::-1]) if node.kind == "add" and g.broadcasts_plainly(node) else ():
        if g.facts[term].dtype == g.facts[name].dtype and (scores := _biased_scores(g, first, steps - 1)):
            return scores._replace(terms=(*scores.terms, (term, 1.0)))
    return None


def _scores(g: Graph, name: str) -> _Scores | None:
    scale = 1.0
    factors: list[Node] = []
    for _ in range(_MOST_STEPS):
        if (node := g.sole(name)) is None:
            break
        if node.kind == "matmul":
            return _Scores(node, scale, tuple(factors))
        if step := _scaling(g, node):
            name, scale = step[0], scale * step[1]
        elif node.kind in ("mul", "div") and g.is_single(node.inputs[1], node.inputs[0]) and g.broadcasts_plainly(node):
            name = node.inputs[0]
            factors.append(node)
        else:
            break
    return None


def _scaling(g: Graph, node: Node) -> tuple[str, float] | None:
    """The operand and the factor, if all that the node does is to multiply by a positive constant."""
    x, factor = "", None
    if node.kind == "affine" and node.attr("shift") == 0:
        x, factor = node.inputs[0], node.attr("scale")
    elif node.kind in ("mul", "div", "add") and g.broadcasts_plainly(node):
        x, y = node.inputs
        if node.kind != "div" and g.number(y, x) is None:
            x, y = y, x
        if (number := g.number(y, x)) is not None:
            factor = {"mul": number, "div": number and 1 / number, "add": None if number else 1}[node.kind]
    return (x, factor) if factor is not None and 1e-6 < factor < 1e6 else None


def _unscaled(g: Graph, name: str, steps: int = _MOST_STEPS) -> tuple[str, float]:
    """`name` without the constant factors that it got on the way, and their product."""
    if not steps or (node := g.sole(name)) is None:
        return name, 1.0
    if step := _scaling(g, node):
        x, scale = _unscaled(g, step[0], steps - 1)
        return x, scale * step[1]
    if node.kind in ("reshape", "transpose"):
        x, scale = _unscaled(g, node.inputs[0], steps - 1)
        if x != node.inputs[0]:
            return g.op(node.kind, x, *node.inputs[1:], **node.attrs), scale
    return name, 1.0


def _swapped(g: Graph, name: str) -> str:
    """`name` with its last two dims swapped."""
    rank = g.rank(name) or 0
    return g.op("transpose", name, perm=(*range(rank - 2), rank - 1, rank - 2))


@rewrite("", "reshape", needs=["softmax", "transpose"])
def transposed_keys(g: Graph, node: Node) -> str | None:
    """PyTorch's dynamo exporter swaps the last two dims of the keys in rank 3, and that would copy them."""
    transpose = g.sole(node.inputs[0], "transpose")
    if not transpose or transpose.attr("perm") != (0, 2, 1) or not (merge := g.sole(transpose.inputs[0], "reshape")):
        return None
    dims = g.facts[merge.inputs[0]].shape
    if dims is None or len(dims) < 3 or g.facts[merge.inputs[1]].values != (-1, *dims[-2:]):
        return None
    return _swapped(g, merge.inputs[0]) if g.facts[node.inputs[1]].values == (*dims[:-2], dims[-1], dims[-2]) else None


FUSIONS = (attention, transposed_keys)
