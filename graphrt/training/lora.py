"""Low-rank adaptation: a weight stays as it is, and the product of two thin matrices is trained in its place.

A weight of shape [m, ...] has the factors [m, rank] and [rank, the rest].
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.formats.shelf import let_go
from graphrt.ir import Program
from graphrt.ir.graph import Graph, Node
from graphrt.training.paths import is_product, stored_in

_LEFT, _RIGHT = "/graphrt.lora_left", "/graphrt.lora_right"


def matrices_in(program: Program, names: Collection[str]) -> dict[str, bool]:
    """Those of `names` that a product multiplies by, each with whether its first axis is the product's input."""
    owners, found = stored_in(program), {}
    ranks = {param.name: len(param.type.shape or ()) for param in program.params}
    for op in program.ops:
        for value in op.inputs[:2] if is_product(op) else ():
            if (name := owners.get(value, "")) in names and ranks[name] >= 2:
                plain = op.kind == "matmul" and op.inputs[1] == name and not op.attrs.get("transpose_b")
                found[name] = plain or op.kind == "conv_transpose"
    return found


def factors(name: str, weight: Any, input_first: bool, rank: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The factor on the input's side is random and the other is zero, so training starts from the model as it is."""
    rows, columns = weight.shape[0], math.prod(weight.shape[1:])
    left = rng.normal(0, input_first / math.sqrt(rows), (rows, rank))
    right = rng.normal(0, (not input_first) / math.sqrt(columns), (rank, columns))
    return {name + _LEFT: left.astype(weight.dtype), name + _RIGHT: right.astype(weight.dtype)}


def adapted_in(weights: Collection[str]) -> list[str]:
    """The weights that have factors among `weights`."""
    return [name.removesuffix(_LEFT) for name in weights if name.endswith(_LEFT)]


def with_factors(program: Program, weights: Mapping[str, Any]) -> Program:
    """A program that reads `weight + left @ right` wherever it read a weight whose factors are in `weights`."""
    if not (adapted := adapted_in(weights)):
        return program
    g = Graph(program)
    for name in adapted:
        pair = [
            g.param(name + side, weights[name + side].shape, weights[name + side].dtype) for side in (_LEFT, _RIGHT)
        ]
        g.at(next(iter(g.nodes), g.end))
        whole = g.op("add", name, g.op("reshape", g.op("matmul", *pair), g.facts[name].shape))
        for node in dict.fromkeys(g.readers[name]):
            if node.kind == "matmul" and node.inputs[0] != node.inputs[1] == name and g.rank(name) == 2:
                g.at(node)
                g.replace(node, _side_path(g, node, *pair))
            else:
                g.rewire(node, [whole if value == name else value for value in node.inputs])
    return g.finish()


def merged(weights: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """`weights`, with each pair of factors replaced by its weight in `source` plus their product."""
    result = dict(weights)
    for name in adapted_in(weights):
        left, right = result.pop(name + _LEFT), result.pop(name + _RIGHT)
        if name not in source or np.size(source[name]) != len(left) * right.shape[1]:
            raise GraphrtError(f"The source has no weight {name!r} that LoRA's factors fit. Give the model of the run.")
        weight = np.asarray(source[name])
        wide = np.float32 if weight.dtype.itemsize < 4 else weight.dtype
        change = (left.astype(wide) @ right.astype(wide)).reshape(weight.shape)
        result[name] = np.add(weight, change, out=change).astype(weight.dtype, copy=False)
        let_go(weight)
    return result


def _side_path(g: Graph, product: Node, left: str, right: str) -> str:
    """x @ w + (x @ left) @ right, which spares the gradient of the whole matrix."""
    flipped = product.attr("transpose_b")
    first, second = (right, left) if flipped else (left, right)
    return g.op("add", *g.again(product), g.op("matmul", *g.again(product, {1: first}), second, transpose_b=flipped))
