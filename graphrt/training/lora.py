"""Low-rank adaptation: a weight stays as it is, and the product of two thin matrices is trained in its place.

A weight of shape [m, ...] has the factors [m, rank] and [rank, the rest].
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Param, Program, TensorType
from graphrt.passes.rewrite import Rewrite
from graphrt.training.paths import PRODUCTS, stored_in

_LEFT, _RIGHT = "/graphrt.lora_left", "/graphrt.lora_right"


def matrices_in(program: Program, names: Collection[str]) -> dict[str, bool]:
    """Those of `names` that a product multiplies by, each with whether its first axis is the product's input."""
    owners, found = stored_in(program), {}
    ranks = {param.name: len(param.type.shape or ()) for param in program.params}
    for op in program.ops:
        for value in op.inputs[:2] if op.kind in PRODUCTS else ():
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
    new = Rewrite(program)
    for name in adapted:
        change = new.add("reshape", new.add("matmul", name + _LEFT, name + _RIGHT), new.add_ints(new.type(name).shape))
        new.alias[name] = new.add("add", name, change)
    for op in program.ops:
        new.origin = op.origin
        if op.kind == "matmul" and op.inputs[1] in adapted and len(new.type(op.inputs[1]).shape or ()) == 2:
            _side_path(new, op)
        else:
            new.keep(op)
    names = [name + side for name in adapted for side in (_LEFT, _RIGHT)]
    params = tuple(Param(name, TensorType(weights[name].shape, weights[name].dtype.name)) for name in names)
    return replace(new.finish(), params=program.params + params)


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
        result[name] = (weight.astype(wide) + change).astype(weight.dtype)
    return result


def _side_path(new: Rewrite, op: Op) -> None:
    """x @ w + (x @ left) @ right, which spares the gradient of the whole matrix."""
    (x, name), flipped = op.inputs, bool(op.attrs.get("transpose_b"))
    first, second = (_RIGHT, _LEFT) if flipped else (_LEFT, _RIGHT)
    whole = new.alias.pop(name)
    frozen = new.add("matmul", x, name, **op.attrs)
    new.alias[name] = whole
    change = new.add("matmul", new.add("matmul", x, name + first, **op.attrs), name + second, transpose_b=flipped)
    new.keep(Op("add", (frozen, change), op.outputs, origin=op.origin))
