"""The head follows the data: it is kept, resized, scaled, or added behind an encoder."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphrt import edit
from graphrt.edit.graph import ModelGraph
from graphrt.edit.names import named_values, unused_name
from graphrt.errors import GraphrtError
from graphrt.ir import Output, TensorType
from graphrt.model import Model
from graphrt.passes.prune import fetching
from graphrt.tasks.dataset import fixed_batch
from graphrt.tasks.outputs import ending, head_behind, is_vector
from graphrt.tasks.source import variant
from graphrt.training.paths import stored_in


class Headed(NamedTuple):
    model: Model
    output: str
    weights: tuple[str, ...] = ()  # The head's, if it is new in whole or in part.
    fresh: bool = False  # Whether all of it is.
    remark: str = ""


class Pooling(NamedTuple):
    """How the states of the tokens become one vector."""

    kind: str = "mean"  # Or "max"; or "cls" or "last", for the state of the first or the last token.
    mask: tuple[str, int] | None = None  # An input, and the value that it has where a token is padding.
    channels_last: bool = False  # Of a map of features.


class Linear(NamedTuple):
    """A head that is one layer with parameters of its own."""

    features: str  # The value that it reads.
    weight: str
    axis: int  # That of the classes, in the weight.
    bias: str | None


def with_free_batch(model: Model) -> Model:
    """An export for one example at a time trains on whole batches, if its weights serve for those too."""
    if fixed_batch(model.program):
        with suppress(GraphrtError):
            free = edit.free_batch(model)
            if {p for p in model.program.params if p.trainable} == {p for p in free.program.params if p.trainable}:
                return free
    return model


def head_weights(model: Model, output: str) -> tuple[str, ...]:
    head, owners = head_behind(model, output), stored_in(model.program)
    operands = [item.node.inputs[item.position] for item in head.operands] if head else []
    return tuple(name for name in dict.fromkeys(map(owners.get, operands)) if name in model.trainable and name)


def linear_head(model: Model, output: str) -> Linear | None:
    if (head := head_behind(model, output)) is None:
        return None
    weight, *others = head.operands
    if not weight.param or others[1:] or any(not (item.is_bias and item.param) for item in others):
        return None
    return Linear(head.layer.inputs[0], weight.param, weight.param_axis, others[0].param if others else None)


def resized(model: Model, output: str, old: int, keep: Sequence[int | None]) -> Headed:
    """The head of `old` classes, with a class for each of `keep`."""
    if list(keep) == list(range(old)):
        return Headed(model, output)
    program = model.program
    if output not in (item.name for item in program.outputs):  # An inner value is a head's only while it is an output.
        model = variant(model, fetching(program, [output]))
    new = edit.resize_head(model, len(keep), keep, output=output)
    known = sum(source is not None for source in keep)
    remark = f"The head had {old:,} classes and now has {len(keep):,}, of which {known:,} keep their weights."
    return Headed(new, output, head_weights(new, output), not known, remark)


def with_head(model: Model, output: str, sample: np.ndarray, classes: int, pooling: Pooling | None) -> Headed:
    """A model whose only output, "logits", is a new linear layer on the pooled `output`, or on each of its tokens."""
    g, features = _pooled(model, output, sample, pooling)
    axis = -1 if sample.ndim == 3 or (pooling and pooling.channels_last) else 1
    width = sample[0].size if is_vector(sample) else sample.shape[axis]
    matrix = np.random.default_rng(0).normal(0, 0.1 / math.sqrt(width), (width, classes)).astype(sample.dtype)
    g.origin = "/head/MatMul"
    weight = g.store("head.weight", matrix, trainable=True)
    product = g.op("matmul", features, weight)
    g.origin = "/head/Add"
    bias = g.store("head.bias", np.zeros(classes, sample.dtype), trainable=True)
    new, name = _giving(g, "logits", g.op("add", product, bias), (classes,) if pooling else (None, classes), sample)
    pooled = "" if is_vector(sample) or not pooling else f"{pooling.kind} pooling and "
    return Headed(new, name, (weight, bias), True, f"{output!r} gets {pooled}a new head, whose output is {name!r}.")


def with_pooling(model: Model, output: str, sample: np.ndarray, pooling: Pooling) -> tuple[Model, str]:
    """A model that gives a vector for each example, and the name of that."""
    if is_vector(sample):
        return model, output
    g, features = _pooled(model, output, sample, pooling)
    return _giving(g, f"{pooling.kind} of {output}", features, (None,), sample)


def with_ending(model: Model, output: str, kind: str, axis: int = 1) -> Model:
    """The model with the op `kind` in place of the softmax or sigmoid that `output` ends in."""
    program, attrs = model.program, dict[str, Any]({"axis": axis} if kind == "softmax" else {})
    last, value = ending(program, output), fetching(program, [output]).outputs[0].value
    if last and last.outputs[0] == value:
        ops = tuple(replace(op, kind=kind, attrs=attrs) if op is last else op for op in program.ops)
        return variant(model, replace(program, ops=ops))
    ops = tuple(replace(op, kind="identity", attrs={}) if op is last else op for op in program.ops)
    g = ModelGraph(variant(model, replace(program, ops=ops)))  # Later ops move the axes, so the new one goes last.
    return _replacing(g, output, g.op(kind, value, **attrs))


def rescaled(
    model: Model, output: str, sample: np.ndarray, factor: np.ndarray, shift: np.ndarray
) -> tuple[Model, dict[str, tuple[int, ...]]]:
    """The model with `output * factor + shift` as `output`. A linear head takes both into its weights.

    Also the parameters that now carry the scale, each with the shape in which a number for each class fits it.
    """
    head, last = linear_head(model, output), ending(model.program, output)
    if head and head.bias and last and {head.weight, head.bias} & set(map(stored_in(model.program).get, last.inputs)):
        weight, bias = np.asarray(model.params[head.weight]), np.asarray(model.params[head.bias])
        across = tuple(-1 if axis == head.axis % weight.ndim else 1 for axis in range(weight.ndim))
        new = {
            head.weight: weight * factor.reshape(across),
            head.bias: (bias.ravel() * factor + shift).reshape(bias.shape),
        }
        shapes = {head.weight: across, head.bias: bias.shape}
        return variant(model, params={name: array.astype(weight.dtype) for name, array in new.items()}), shapes
    g, shape = ModelGraph(model), sample.shape[1:]
    g.origin = "/head/Scale"
    names = [
        g.store(f"head.{name}", numbers.reshape(shape).astype(sample.dtype), trainable=True)
        for name, numbers in (("scale", factor), ("shift", shift))
    ]
    value = g.op("add", g.op("mul", fetching(model.program, [output]).outputs[0].value, names[0]), names[1])
    return _replacing(g, output, value), dict.fromkeys(names, shape)


def _replacing(g: ModelGraph, output: str, value: str) -> Model:
    if output in (item.name for item in g.outputs):
        g.outputs = [item._replace(value=value) if item.name == output else item for item in g.outputs]
    else:
        g.outputs = [Output(output, value)]
    return g.to_model()


def _pooled(model: Model, output: str, sample: np.ndarray, pooling: Pooling | None) -> tuple[ModelGraph, str]:
    g, states = ModelGraph(model), fetching(model.program, [output]).outputs[0].value
    if pooling is None:
        return g, states
    g.origin, reduce = "/pooling/Pool", "reduce_max" if pooling.kind == "max" else "reduce_mean"
    if is_vector(sample):
        return g, states if sample.ndim == 2 else g.op("reshape", states, [0, -1])
    if sample.ndim > 3:
        axes = range(1, sample.ndim - 1) if pooling.channels_last else range(2, sample.ndim)
        return g, g.op(reduce, states, list(axes))
    if pooling.kind == "cls" or (pooling.kind == "last" and pooling.mask is None):
        return g, g.op("gather", states, 0 if pooling.kind == "cls" else -1, axis=1)
    if pooling.mask is None:
        return g, g.op(reduce, states, [1])
    name, padding = pooling.mask
    real = g.op("not_equal", g.op("cast", name, dtype="int64"), padding)
    if pooling.kind == "max":
        hidden = g.op("where", g.op("unsqueeze", real, [2]), states, np.array(-6e4, sample.dtype))
        return g, g.op("reduce_max", hidden, [1])
    if pooling.kind == "last":
        ones = g.op("cast", real, dtype="int64")
        real = g.op("equal", g.op("mul", g.op("cumsum", ones, 1, reverse=True), ones), 1)
    mask = g.op("unsqueeze", g.op("cast", real, dtype=sample.dtype), [2])
    total, count = (g.op("reduce_sum", value, [1]) for value in (g.op("mul", states, mask), mask))
    return g, g.op("div", total, g.op("maximum", count, np.ones((), sample.dtype)))


def _giving(g: ModelGraph, wanted: str, value: str, dims: tuple[Any, ...], sample: np.ndarray) -> tuple[Model, str]:
    name = unused_name(wanted, {output.value for output in named_values(g.model.program).values()})
    batch = (g.model.program.inputs[0].type.shape or (None,))[0]
    g.outputs = [Output(name, value, TensorType((batch, *dims), sample.dtype.name))]
    return g.to_model(), name
