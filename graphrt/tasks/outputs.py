"""What a model takes and gives: pictures or texts, the output that matters, and whether that holds probabilities."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program, is_float
from graphrt.ir.schema import SIGNATURES
from graphrt.model import Model
from graphrt.passes.prune import fetching
from graphrt.tasks.data.preprocessing import Preprocessing, picture_for, picture_input, preprocessing_for
from graphrt.tasks.data.texts import Encoder, inputs_by_role, text_for
from graphrt.tasks.dataset import fixed_batch
from graphrt.tasks.options import PICTURE_OPTIONS, TEXT_OPTIONS, Options, refuse_unused
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source

if TYPE_CHECKING:
    from graphrt.passes.heads import Head

Feeder: TypeAlias = Preprocessing | Encoder
ITEM_OPTIONS = (*PICTURE_OPTIONS, *TEXT_OPTIONS, "flip", "crop")


class Probe(NamedTuple):
    recipe: Recipe  # With the preprocessing and the output.
    output: str
    sample: np.ndarray
    scores: bool  # Whether it holds a score for each class, and not features.


def takes_pictures(model: Model) -> bool:
    return picture_input(model.program.inputs) is not None


def prepared(source: Source, options: Options, *, training: bool = False) -> Recipe:
    """The source's recipe, with all its preprocessing."""
    pictures = takes_pictures(source.model)
    unused = TEXT_OPTIONS if pictures else (*PICTURE_OPTIONS, "flip", "crop")
    refuse_unused(options, tuple(vars(options).keys() - unused), "pictures" if pictures else "texts")
    if pictures:
        return replace(source.recipe, picture=picture_for(source, options, training=training), text=None)
    inputs_by_role(source.model.program.inputs)  # Refuses a model that takes neither.
    return replace(source.recipe, text=text_for(source, options), picture=None)


def feeder_for(model: Model, recipe: Recipe) -> Feeder:
    if recipe.picture:
        return preprocessing_for(model.program.inputs, recipe.picture)
    assert recipe.text
    return Encoder(model, recipe.text)


def items_at_once(feeder: Feeder) -> dict[str, int]:
    """Fields of a `Pipeline`. Among many texts, more have the same length."""
    return {"batch_size": 32, "items_at_once": 512} if isinstance(feeder, Encoder) else {}


def probe(source: Source, options: Options, *, training: bool = False) -> Probe:
    """Run the model once, to see what it gives."""
    if training not in source.probes:
        model, recipe = source.model, prepared(source, options, training=training)
        inputs = feeder_for(model, recipe).blank(sample_size(model))
        output, sample = chosen_output(model, inputs, options.fetch or recipe.output)
        head = head_behind(model, output) if is_vector(sample) else None
        if head:
            scores = head.classes == sample[0].size and "embed" not in output.lower()
        else:  # A quantised head is not found.
            named = len(recipe.classes) == sample[0].size or "logit" in output.lower()
            scores = (
                not training and is_vector(sample) and (named or holds_probabilities(model.program, output, sample))
            )
        source.probes[training] = Probe(replace(recipe, output=output), output, sample, scores)
    return source.probes[training]


def sample_size(model: Model) -> int:
    """The number of examples in a batch that only shows what the model gives."""
    return fixed_batch(model.program) or 1


def chosen_output(model: Model, inputs: Mapping[str, Any], asked: str | None) -> tuple[str, np.ndarray]:
    """The value that matters, with a sample. Scores come before embeddings, and those before the states of tokens."""
    results = model.run(inputs, None if asked is None else [asked])
    floats = {name: v for name, v in results.items() if isinstance(v, np.ndarray) and is_float(v.dtype) and v.ndim}
    if not floats:
        raise GraphrtError(f"{', '.join(map(repr, results))} holds no floats. Choose scores with --fetch.")
    heads = _heads_of(model.program) if len(floats) > 1 else {}
    name = min(floats, key=lambda name: ("pooler" in name, name not in heads, not is_vector(floats[name])))
    if rivals := [other for other in floats if name in heads and heads.get(other, heads[name]) is not heads[name]]:
        raise GraphrtError(f"{name!r} and {rivals[0]!r} both have a head. Choose one with --fetch.")
    return name, floats[name]


def head_behind(model: Model, output: str) -> "Head | None":
    return _heads_of(fetching(model.program, [output])).get(output)


def is_vector(sample: np.ndarray) -> bool:
    """Whether an example has one row of numbers. Dims of 1 may follow it."""
    return sample.ndim <= 2 or math.prod(sample.shape[2:]) == 1


def ending(program: Program, name: str) -> Op | None:
    """The op that makes the numbers of the value `name`. Any after it only move them."""
    makers, value = {op.outputs[0]: op for op in program.ops if op.outputs}, fetching(program, [name]).outputs[0].value
    while (op := makers.get(value)) is not None and _only_moves(op):
        value = op.inputs[0]
    return op


def holds_probabilities(program: Program, name: str, sample: np.ndarray) -> bool:
    """Also after a clipped sigmoid, a slice or a mean of softmaxes, or a softmax that is written out."""
    if sample.min() < 0 or sample.max() > 1:
        return False
    reached = {fetching(program, [name]).outputs[0].value}
    for op in reversed(program.ops):
        if not reached.isdisjoint(op.outputs) and not SIGNATURES[op.kind].product and op.kind != "shape":
            if SIGNATURES[op.kind].bounds == (0, 1):
                return True
            if op.kind == "div" and any(sums_to_one(sample, axis) for axis in class_axes(sample)):
                return True
            reached.update(op.inputs)
    return False


def class_axes(sample: np.ndarray) -> list[int]:
    """The axes that could count classes: first those along which the output sums to 1, and the last before others."""
    axes = [axis for axis in reversed(range(1, sample.ndim)) if sample.shape[axis] > 1]
    return sorted(axes, key=lambda axis: not sums_to_one(sample, axis))


def sums_to_one(array: np.ndarray, axis: int) -> bool:
    return np.allclose(array.sum(axis, dtype="float64"), 1, atol=0.02)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _only_moves(op: Op) -> bool:
    return SIGNATURES[op.kind].reshapes or SIGNATURES[op.kind].casts or op.kind == "transpose"


def _heads_of(program: Program) -> dict[str, "Head"]:
    from graphrt.ir.graph import Graph
    from graphrt.passes.heads import Head, find_heads

    return {name: head for name, head in find_heads(Graph(program)).items() if isinstance(head, Head)}
