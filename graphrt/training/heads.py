"""The head follows the data: it is kept, resized, or added behind an encoder."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.edit import resize_head
from graphrt.edit.draft import Draft, unused_name
from graphrt.errors import GraphrtError
from graphrt.ir import Output, TensorType, is_float
from graphrt.ir.graph import Graph
from graphrt.model import Model
from graphrt.passes.heads import Head, find_heads
from graphrt.passes.prune import fetching
from graphrt.training.paths import stored_in


class Headed(NamedTuple):
    model: Model
    output: str
    weights: tuple[str, ...] = ()  # The head's, if it is new in whole or in part.
    remark: str = ""


class Pooling(NamedTuple):
    """How the states of the tokens become one vector."""

    kind: str = "mean"  # Or "cls", for the first token's state.
    mask: tuple[str, int] | None = None  # An input, and the value that it has where a token is padding.
    channels_last: bool = False  # Of a map of features.


def chosen_output(model: Model, inputs: Mapping[str, Any], asked: str | None) -> tuple[str, np.ndarray]:
    """The value to train, with a sample. Scores come before embeddings, and those before the states of the tokens."""
    results = model.run(inputs, None if asked is None else [asked])
    floats = {name: v for name, v in results.items() if isinstance(v, np.ndarray) and is_float(v.dtype) and v.ndim}
    if not floats:
        raise GraphrtError(f"{', '.join(map(repr, results))} holds no floats to train on. Choose scores with --fetch.")
    heads = find_heads(Graph(model.program))

    def rank(name: str) -> tuple[bool, ...]:
        return "pooler" in name, not isinstance(heads.get(name), Head), not _is_vector(floats[name])

    name = min(floats, key=rank)
    if rivals := [other for other in floats if other != name and _are_rivals(heads.get(name), heads.get(other))]:
        raise GraphrtError(f"{name!r} and {rivals[0]!r} both have a head. Choose the one to train with --fetch.")
    return name, floats[name]


def head_behind(model: Model, output: str) -> Head | None:
    found = find_heads(Graph(fetching(model.program, [output])))[output]
    return found if isinstance(found, Head) else None


def classifier_head(model: Model, output: str, sample: np.ndarray) -> Head | None:
    """The head, if `output` holds a score for each of its classes, and not features."""
    head = head_behind(model, output) if _is_vector(sample) and "embed" not in output.lower() else None
    return head if head and head.classes == sample[0].size else None


def head_weights(model: Model, output: str) -> tuple[str, ...]:
    head, owners = head_behind(model, output), stored_in(model.program)
    operands = [item.node.inputs[item.position] for item in head.operands] if head else []
    return tuple(name for name in dict.fromkeys(map(owners.get, operands)) if name in model.trainable and name)


def resized(model: Model, output: str, old: int, keep: Sequence[int | None]) -> Headed:
    """The head of `old` classes, with a class for each of `keep`."""
    if list(keep) == list(range(old)):
        return Headed(model, output)
    program = model.program
    if output not in (item.name for item in program.outputs):  # An inner value is a head's only while it is an output.
        model = Model(fetching(program, [output]), model.params, model.device)
    new = resize_head(model, len(keep), keep, output=output)
    known = sum(source is not None for source in keep)
    remark = f"The head had {old:,} classes and now has {len(keep):,}, of which {known:,} keep their weights."
    return Headed(new, output, head_weights(new, output), remark)


def with_head(model: Model, output: str, sample: np.ndarray, classes: int, pooling: Pooling) -> Headed:
    """A model whose only output, "logits", is a new linear layer on the pooled `output`."""
    draft, features = _pooled(model, output, sample, pooling)
    width = (
        sample[0].size if _is_vector(sample) else sample.shape[-1 if sample.ndim == 3 or pooling.channels_last else 1]
    )
    matrix = np.random.default_rng(0).normal(0, 0.1 / math.sqrt(width), (width, classes)).astype(sample.dtype)
    draft.origin = "/head/MatMul"
    weight = draft.store("head.weight", matrix, trainable=True)
    product = draft.op("matmul", features, weight)
    draft.origin = "/head/Add"
    bias = draft.store("head.bias", np.zeros(classes, sample.dtype), trainable=True)
    new, name = _giving(draft, "logits", draft.op("add", product, bias), classes, sample)
    pooled = "" if _is_vector(sample) else f"{pooling.kind} pooling and "
    return Headed(new, name, (weight, bias), f"{output!r} gets {pooled}a new head, whose output is {name!r}.")


def with_pooling(model: Model, output: str, sample: np.ndarray, pooling: Pooling) -> tuple[Model, str]:
    """A model that gives a vector for each example, and the name of that."""
    if _is_vector(sample):
        return model, output
    draft, features = _pooled(model, output, sample, pooling)
    return _giving(draft, f"{pooling.kind} of {output}", features, None, sample)


def _is_vector(sample: np.ndarray) -> bool:
    """Whether an example has one row of numbers. Dims of 1 may follow it."""
    return sample.ndim <= 2 or math.prod(sample.shape[2:]) == 1


def _are_rivals(first: Any, second: Any) -> bool:
    return isinstance(first, Head) and isinstance(second, Head) and first is not second


def _pooled(model: Model, output: str, sample: np.ndarray, pooling: Pooling) -> tuple[Draft, str]:
    draft = Draft(model)
    for op in model.program.ops:
        draft.keep(op)
    draft.origin, states = "/pooling/Pool", fetching(model.program, [output]).outputs[0].value
    if _is_vector(sample):
        return draft, states if sample.ndim == 2 else draft.op("reshape", states, [0, -1])
    if sample.ndim > 3:
        axes = range(1, sample.ndim - 1) if pooling.channels_last else range(2, sample.ndim)
        return draft, draft.op("reduce_mean", states, list(axes))
    if pooling.kind == "cls":
        return draft, draft.op("gather", states, 0, axis=1)
    if pooling.mask is None:
        return draft, draft.op("reduce_mean", states, [1])
    name, padding = pooling.mask
    real = draft.op("not_equal", draft.op("cast", name, dtype="int64"), padding)
    mask = draft.op("unsqueeze", draft.op("cast", real, dtype=sample.dtype), [2])
    total, count = (draft.op("reduce_sum", value, [1]) for value in (draft.op("mul", states, mask), mask))
    return draft, draft.op("div", total, draft.op("maximum", count, np.ones((), sample.dtype)))


def _giving(draft: Draft, wanted: str, value: str, width: int | None, sample: np.ndarray) -> tuple[Model, str]:
    program = draft.model.program
    name = unused_name(wanted, {*program.arguments, *(name for op in program.ops for name in op.outputs)})
    batch = (program.inputs[0].type.shape or (None,))[0]
    return draft.finish(outputs=(Output(name, value, TensorType((batch, width), sample.dtype.name)),)), name
