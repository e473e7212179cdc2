"""Classification and regression: which of them a model and its targets mean, with the loss and the figures."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import Op, Program
from graphrt.kernels.operands import widened
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune
from graphrt.training.dataset import Dataset
from graphrt.training.front import Front
from graphrt.training.history import Figures
from graphrt.training.paths import PRODUCTS

_ONLY_MOVE_DATA = ("identity", "cast", "reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose")
_SQUASHING = ("sigmoid", "hard_sigmoid", "softmax")
_LEAST = 1e-7  # The smallest probability that float32 can tell from 0 at both ends.


class Objective(Protocol):
    """What `graphrt finetune` trains for: the value `output` of `model`, which has the source's parameters."""

    @property
    def model(self) -> Model: ...
    @property
    def output(self) -> str: ...
    @property
    def description(self) -> str: ...

    def loss(self, outputs: dict[str, Any], targets: Any) -> tuple[Any, dict[str, Any]]: ...

    def figures(self, model: Model, data: Dataset, batch_size: int, front: Front | None = None) -> Figures:
        """Means over `data`, the loss first. `model` has this objective's program, or what follows `front` in it."""


@dataclass(frozen=True, eq=False)
class Task:
    """`model` has the source's parameters, and gives `output` as logits where the task is classification, if it can."""

    model: Model
    output: str
    kind: Literal["classes", "probabilities", "binary", "regression"]
    axis: int = -1  # That of the classes.
    squashed: bool = False  # Whether `output` still holds probabilities.
    classes: int = 0  # Their number, where the targets are class numbers.
    ignored: float | None = None  # A target that counts for nothing.
    class_weights: np.ndarray | None = None

    @property
    def description(self) -> str:
        names = {"regression": "Regression", "binary": "Yes-or-no classification"}
        return f"{names.get(self.kind, 'Classification')} on {self.output!r}"

    def loss(self, outputs: dict[str, Any], targets: Any) -> tuple[Any, dict[str, Any]]:
        loss, weight, second, count = self._sums(outputs[self.output], targets).sum(1)
        return loss / jnp.where(weight > 0, weight, 1), {self._names[1]: second / jnp.maximum(count, 1)}

    def figures(self, model: Model, data: Dataset, batch_size: int, front: Front | None = None) -> Figures:
        totals = np.zeros(4)
        for (inputs, targets), count in data.in_order(batch_size, front):
            output = model.run(inputs, [self.output], seed=0)[self.output]
            totals += np.asarray(self._compiled_sums(output, targets))[:, :count].sum(1)
        if not totals[1]:
            raise GraphrtError("Every held-out target is ignored or has the weight 0. Hold out more examples.")
        return dict(zip(self._names, (totals[::2] / totals[1::2]).tolist(), strict=True))

    @property
    def _names(self) -> tuple[str, str]:
        return ("mean squared error", "mean absolute error") if self.kind == "regression" else ("loss", "accuracy")

    @functools.cached_property
    def _compiled_sums(self) -> Any:
        return jax.jit(self._sums)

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

    def _sums(self, output: Any, targets: Any) -> Any:
        """For each example: its weighted losses, their weights, its second figures, and the count of those."""
        output, targets = self._paired(output, targets)
        counted = jnp.ones(targets.shape, bool) if self.ignored is None else targets != self.ignored
        targets = jnp.where(counted, targets, 0)
        weights = counted.astype(output.dtype)
        if self.class_weights is not None:
            weights *= jnp.asarray(self.class_weights, output.dtype)[targets.astype("int32")]
        if self.kind == "regression":
            second = jnp.abs(output - targets)
        elif self.kind == "binary":
            second = (output > 0) == (targets > 0.5)
        elif self.kind == "classes":
            second = output.argmax(-1, keepdims=True) == targets
        else:
            second, weights, counted = output.argmax(-1) == targets.argmax(-1), weights[..., 0], counted[..., 0]
        losses = jnp.where(counted, self._losses(output, targets), 0)
        parts = losses * weights, weights, second * counted, counted
        return jnp.stack([part.astype(output.dtype).reshape(len(output), -1).sum(1) for part in parts])


def optimizer_for(peak_rate: float, steps: int, head: Collection[str] = (), head_rate: float = 0) -> Any:
    """Adam on clipped gradients. Its rate rises for a tenth of the steps, and then falls along a cosine."""
    optax, rising = require("optax", extra="train"), steps // 10
    rate = optax.warmup_cosine_decay_schedule(peak_rate / (rising + 1), peak_rate, rising, steps)
    faster = optax.masked(optax.scale(head_rate / peak_rate), lambda weights: {n: n in head for n in weights})
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate), faster)


def class_weights_for(task: Task, data: Dataset, asked: Sequence[float] | Literal["balanced"]) -> np.ndarray:
    """A weight for each class. Balanced ones give every class in `data` the same total."""
    targets = data.targets[data.rows]
    targets = targets if task.ignored is None else targets[targets != task.ignored]
    if not (task.kind == "classes" or (task.kind == "binary" and np.isin(targets, (0, 1)).all())):
        raise GraphrtError("--class-weights needs targets that are class numbers, or each 0 or 1.")
    counts = np.bincount(targets.reshape(-1).astype("int64"), minlength=task.classes or 2)
    if isinstance(asked, str):
        return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
    if len(asked) != len(counts):
        raise GraphrtError(f"--class-weights has {len(asked)} numbers, but there are {len(counts)} classes.")
    return np.array(asked)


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


def task_for(
    model: Model, name: str, data: Dataset, batch_size: int, asked: str | None, ignored: float | None = None
) -> Task:
    """The task of fitting the value `name` to the targets. Integer targets, or a final softmax, mean classification."""
    last, targets = _last_computing_op(fetching(model.program, [name])), data.targets
    ending = last.kind if last else None
    if ignored is not None:
        targets = np.where(targets == ignored, np.zeros_like(targets), targets)
    sample = model.run(data.sample(batch_size), [name])[name]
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
        return Task(model, name, "regression", ignored=ignored)

    model = giving_logits(model, name)
    axes = _class_axes(np.exp(sample) if ending == "log_softmax" else sample)
    squashed = ending not in ("softmax", "sigmoid") and _holds_probabilities(model.program, name, sample, axes)
    if not alike:
        axis = _axis_for_labels(sample.shape, axes, targets, shapes)
        return Task(model, name, "classes", axis, squashed, sample.shape[axis], ignored)
    if targets.min() < 0 or targets.max() > 1:
        raise GraphrtError(
            f"{shapes} For classification such targets must lie in 0..1, but they span "
            f"{targets.min()}..{targets.max()}. To fit them as quantities, use --task regression."
        )
    targets = targets.reshape(len(targets), *sample.shape[1:])
    if ending != "sigmoid" and axes and _sums_to_one(targets, axes[0]):
        if ignored is not None:
            raise GraphrtError(f"{shapes} A label can be ignored only among class numbers, not in one-hot targets.")
        return Task(model, name, "probabilities", axes[0], squashed)
    if ending in ("softmax", "log_softmax"):
        raise GraphrtError(f"{name!r} comes from a softmax, so targets of its shape must sum to 1 over the classes.")
    return Task(model, name, "binary", squashed=squashed, ignored=ignored)


def giving_logits(model: Model, name: str) -> Model:
    """A probability that has rounded to 0 has no gradient, and its logarithm is infinite. Logits have neither fault."""
    program = model.program
    last = _last_computing_op(fetching(program, [name]))
    if last is None or last.kind not in ("softmax", "sigmoid"):
        return model
    logits = replace(last, kind="log_softmax" if last.kind == "softmax" else "identity")
    ops = tuple(logits if op is last else op for op in program.ops)
    return Model(replace(program, ops=ops), model.params, model.device)


def _holds_probabilities(program: Program, name: str, sample: np.ndarray, axes: list[int]) -> bool:
    """As after a clipped sigmoid, a slice or a mean of softmaxes, or a softmax that is written out."""
    if sample.min() < 0 or sample.max() > 1:
        return False
    program = fetching(program, [name])
    reached = {program.outputs[0].value}
    for op in reversed(program.ops):
        if not reached.isdisjoint(op.outputs) and op.kind not in (*PRODUCTS, "shape"):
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
            f"0 to {classes - 1}. Renumber the labels, pass --ignore-label, or resize the head with --classes."
        )
    return fitting[0]


def _sums_to_one(array: np.ndarray, axis: int) -> bool:
    return np.allclose(array.sum(axis, dtype="float64"), 1, atol=0.02)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
