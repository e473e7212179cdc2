"""Classification and regression: which of them a model and its targets mean, with the loss and the figures."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import Op, Program
from graphrt.kernels.base import widened
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune
from graphrt.training.dataset import Dataset

_ONLY_MOVE_DATA = ("identity", "cast", "reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose")
_SQUASHING = ("sigmoid", "hard_sigmoid", "softmax")
_WEIGHTED = ("matmul", "einsum", "conv", "conv_transpose")
_LEAST = 1e-7  # The smallest probability that float32 can tell from 0 at both ends.


@dataclass(frozen=True)
class Task:
    """`model` has the source's parameters, and gives `output` as logits where the task is classification, if it can."""

    model: Model
    output: str
    kind: Literal["classes", "probabilities", "binary", "regression"]
    axis: int = -1  # That of the classes.
    squashed: bool = False  # Whether `output` still holds probabilities.

    @property
    def description(self) -> str:
        names = {"regression": "Regression", "binary": "Yes-or-no classification"}
        return f"{names.get(self.kind, 'Classification')} on {self.output!r}"

    def loss(self, outputs: dict[str, Any], targets: Any) -> jax.Array:
        return self._losses(*self._paired(outputs[self.output], targets)).mean()

    def figures(self, model: Model, data: Dataset, batch_size: int) -> dict[str, float]:
        """Means over `data`, for a model with this task's program."""
        measure, totals = jax.jit(self._measure), np.zeros(2)
        for (inputs, targets), count in data.in_order(batch_size):
            totals += np.asarray(measure(model.run(inputs, [self.output])[self.output], targets))[:, :count].sum(1)
        names = ("mean squared error", "mean absolute error") if self.kind == "regression" else ("loss", "accuracy")
        return dict(zip(names, (totals / len(data)).tolist(), strict=True))

    def _paired(self, output: Any, targets: Any) -> tuple[Any, Any]:
        """Both with the classes last."""
        output = widened(output)
        if self.squashed:
            inside = output + jax.lax.stop_gradient(jnp.clip(output, _LEAST, 1 - _LEAST) - output)
            output = jnp.log(inside) - (jnp.log1p(-inside) if self.kind == "binary" else 0)
        if self.kind == "classes":
            output = jnp.moveaxis(output, self.axis, -1)
            return output, targets.reshape(*output.shape[:-1], 1).astype("int32")
        targets = targets.reshape(output.shape).astype(output.dtype)
        return jnp.moveaxis(output, self.axis, -1), jnp.moveaxis(targets, self.axis, -1)

    def _losses(self, output: Any, targets: Any) -> Any:
        if self.kind == "classes":
            return -jnp.take_along_axis(jax.nn.log_softmax(output), targets, -1)
        if self.kind == "probabilities":
            return -jnp.where(targets > 0, targets * jax.nn.log_softmax(output), 0).sum(-1)
        if self.kind == "binary":
            return jax.nn.softplus(output) - targets * output
        return (output - targets) ** 2

    def _measure(self, output: Any, targets: Any) -> Any:
        """The two figures of each example."""
        output, targets = self._paired(output, targets)
        if self.kind == "regression":
            second = jnp.abs(output - targets)
        elif self.kind == "binary":
            second = (output > 0) == (targets > 0.5)
        else:
            second = output.argmax(-1) == (targets[..., 0] if self.kind == "classes" else targets.argmax(-1))
        return jnp.stack([each.reshape(len(output), -1).mean(1) for each in (self._losses(output, targets), second)])


def optimizer_for(peak_rate: float, steps: int) -> Any:
    """Adam on clipped gradients. Its rate rises for a tenth of the steps, and then falls along a cosine."""
    optax, rising = require("optax", extra="train"), steps // 10
    rate = optax.warmup_cosine_decay_schedule(peak_rate / (rising + 1), peak_rate, rising, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))


def output_program(program: Program, name: str | None, arrays: Collection[str]) -> Program:
    """The part of `program` that computes `name`; or else its only output, or the one that an array is named after."""
    named = {output.name for output in program.outputs if output.name in arrays} - {
        item.name for item in program.inputs
    }
    if name is None and len(named) == 1:
        name = named.pop()
    if name is None and len(program.outputs) != 1:
        names = ", ".join(repr(output.name) for output in program.outputs)
        raise GraphrtError(f"The model's outputs are {names}. Choose the one that the targets are for, with --fetch.")
    return prune(program if name is None else fetching(program, [name]))


def task_for(model: Model, name: str, data: Dataset, batch_size: int, asked: str | None) -> Task:
    """The task of fitting the value `name` to the targets. Integer targets, or a final softmax, mean classification."""
    last, targets = _last_computing_op(fetching(model.program, [name])), data.targets
    ending = last.kind if last else None
    sample = model.run(next(data.in_order(batch_size))[0][0], [name])[name]
    if not (isinstance(sample, np.ndarray) and sample.shape[:1] == (batch_size,)):
        raise GraphrtError(f"{name!r} is not an array with a row for each example, so it cannot be given targets.")
    if not jnp.issubdtype(sample.dtype, jnp.floating):
        raise GraphrtError(f"{name!r} is {sample.dtype}, which has no gradient. Choose earlier scores with --fetch.")
    shapes = f"For one example, {name!r} has shape {list(sample.shape[1:])} and the target {list(targets.shape[1:])}."
    alike = _squeezed(sample.shape[1:]) == _squeezed(targets.shape[1:])
    labels = targets.dtype.kind != "f" or (ending == "sigmoid" and np.isin(targets, (0, 1)).all())
    if asked == "regression" or not (asked or labels or ending in ("softmax", "log_softmax")):
        if not alike:
            raise GraphrtError(f"{shapes} Regression needs equal shapes. For class numbers, use --task classification.")
        return Task(model, name, "regression")

    if last and ending in ("softmax", "sigmoid"):
        model = Model(_giving_logits(model.program, last), model.params, model.device)
    axes = _class_axes(np.exp(sample) if ending == "log_softmax" else sample)
    squashed = ending not in ("softmax", "sigmoid") and _holds_probabilities(model.program, name, sample, axes)
    if not alike:
        return Task(model, name, "classes", _axis_for_labels(sample.shape, axes, targets, shapes), squashed)
    if targets.min() < 0 or targets.max() > 1:
        raise GraphrtError(
            f"{shapes} For classification such targets must lie in 0..1, but they span "
            f"{targets.min()}..{targets.max()}. To fit them as quantities, use --task regression."
        )
    targets = targets.reshape(len(targets), *sample.shape[1:])
    if ending != "sigmoid" and axes and _sums_to_one(targets, axes[0]):
        return Task(model, name, "probabilities", axes[0], squashed)
    if ending in ("softmax", "log_softmax"):
        raise GraphrtError(f"{name!r} comes from a softmax, so targets of its shape must sum to 1 over the classes.")
    return Task(model, name, "binary", squashed=squashed)


def _holds_probabilities(program: Program, name: str, sample: np.ndarray, axes: list[int]) -> bool:
    """As after a clipped sigmoid, a slice or a mean of softmaxes, or a softmax that is written out."""
    if sample.min() < 0 or sample.max() > 1:
        return False
    program = fetching(program, [name])
    reached = {program.outputs[0].value}
    for op in reversed(program.ops):
        if not reached.isdisjoint(op.outputs) and op.kind not in (*_WEIGHTED, "shape"):
            if op.kind in _SQUASHING:
                return True
            reached.update(op.inputs)
    return bool(axes) and _sums_to_one(sample, axes[0])


def _last_computing_op(program: Program) -> Op | None:
    """The op that makes the output's numbers. Any after it only move them."""
    makers, value = {op.outputs[0]: op for op in program.ops if op.outputs}, program.outputs[0].value
    while (op := makers.get(value)) is not None and op.kind in _ONLY_MOVE_DATA:
        value = op.inputs[0]
    return op


def _giving_logits(program: Program, last: Op) -> Program:
    """A probability that has rounded to 0 has no gradient, and its logarithm is infinite. Logits have neither fault."""
    logits = replace(last, kind="log_softmax" if last.kind == "softmax" else "identity")
    return replace(program, ops=tuple(logits if op is last else op for op in program.ops))


def _class_axes(sample: np.ndarray) -> list[int]:
    """The axes that could count classes: first those along which the output sums to 1, and the last before others."""
    axes = [axis for axis in reversed(range(1, sample.ndim)) if sample.shape[axis] > 1]
    return sorted(axes, key=lambda axis: not _sums_to_one(sample, axis))


def _axis_for_labels(shape: tuple[int, ...], axes: list[int], labels: np.ndarray, shapes: str) -> int:
    fitting = [axis for axis in axes if _squeezed(shape[1:axis] + shape[axis + 1 :]) == _squeezed(labels.shape[1:])]
    if not fitting:
        raise GraphrtError(f"{shapes} Class numbers must have the output's shape without the axis of the classes.")
    classes = shape[fitting[0]]
    if (bad := (labels < 0) | (labels >= classes) | (labels % 1 != 0)).any():
        raise GraphrtError(
            f"Row {np.argwhere(bad)[0][0]} has the label {labels[bad][0]}, but the model's classes are "
            f"0 to {classes - 1}. Renumber the labels, or train a new head with graphrt.train."
        )
    return fitting[0]


def _sums_to_one(array: np.ndarray, axis: int) -> bool:
    return np.allclose(array.sum(axis, dtype="float64"), 1, atol=0.02)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
