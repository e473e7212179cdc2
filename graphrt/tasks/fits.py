"""The losses of classification and regression, and which of them a model's output and its targets mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import is_float
from graphrt.model import Model
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.outputs import class_axes, ending, holds_probabilities, sums_to_one
from graphrt.tasks.source import variant

_LEAST = 1e-7  # The smallest probability that float32 can tell from 0 at both ends.


@dataclass(frozen=True, eq=False)
class Fit:
    """Of the value `output` to targets. The same arithmetic trains on JAX and scores on NumPy."""

    output: str
    kind: Literal["classes", "probabilities", "binary", "labels", "regression"]
    axis: int = -1  # That of the classes.
    squashed: bool = False  # Whether `output` holds probabilities, and not logits.
    classes: int = 0  # Their number, where the targets are class numbers.
    ignored: float | None = None  # A target that counts for nothing.
    class_weights: np.ndarray | None = None
    scale: Any = 1.0  # The unit that a regression's errors are measured in, for each of its columns.

    @property
    def description(self) -> str:
        names = {"regression": "Regression", "binary": "Yes-or-no classification", "labels": "Several labels"}
        return f"{names.get(self.kind, 'Classification')} on {self.output!r}"

    @property
    def figure(self) -> str:
        return {"regression": "mean absolute error", "labels": "f1"}.get(self.kind, "accuracy")

    def loss(self, outputs: dict[str, Any], targets: Any) -> tuple[Any, dict[str, Any]]:
        import jax
        import jax.numpy as jnp

        output = _widened(outputs[self.output])
        if self.squashed:
            output += jax.lax.stop_gradient(jnp.clip(output, _LEAST, 1 - _LEAST) - output)
        loss, weight, second, count = self._sums(jnp, output, targets).sum(1)
        return loss / jnp.where(weight > 0, weight, 1), {self.figure: second / jnp.maximum(count, 1)}

    def figures(self, model: Model, data: Dataset, batch_size: int, front: Any = None) -> dict[str, float]:
        """Means over `data`. `model` gives `output`, from the features of `front` if there is one."""
        totals = np.zeros(4)
        for (inputs, targets), count in data.in_order(batch_size, front):
            output = model.run(inputs, [self.output], seed=0)[self.output].astype(np.float64)
            with np.errstate(invalid="ignore"):
                sums = self._sums(np, output.clip(_LEAST, 1 - _LEAST) if self.squashed else output, targets)
            totals += sums[:, :count].sum(1)
        if not totals[1]:
            raise GraphrtError("Every held-out target is ignored or has the weight 0. Hold out more examples.")
        return {"loss": float(totals[0] / totals[1]), self.figure: float(totals[2] / max(totals[3], 1))}

    def weighted(self, targets: np.ndarray, asked: Sequence[float] | str | None) -> "Fit":
        """With a weight for each class. Balanced ones give every class among `targets` the same total."""
        if asked is None:
            return self
        targets = targets if self.ignored is None else targets[targets != self.ignored]
        if not (self.kind == "classes" or (self.kind in ("binary", "labels") and np.isin(targets, (0, 1)).all())):
            raise GraphrtError("--class-weights needs targets that are class numbers, or each 0 or 1.")
        counts = np.bincount(targets.reshape(-1).astype("int64"), minlength=self.classes or 2)
        if isinstance(asked, str):
            return replace(self, class_weights=counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))
        if len(asked) != len(counts):
            raise GraphrtError(f"--class-weights has {len(asked)} numbers, but there are {len(counts)} classes.")
        return replace(self, class_weights=np.array(asked))

    def _paired(self, xp: Any, output: Any, targets: Any) -> tuple[Any, Any]:
        """Logits and targets, both with the classes last."""
        if self.squashed:
            output = xp.log(output) - (xp.log1p(-output) if self.kind in ("binary", "labels") else 0)
        if self.kind == "classes":
            output = xp.moveaxis(output, self.axis, -1)
            return output, targets.reshape(*output.shape[:-1], 1).astype("int32")
        output = output.reshape(len(output), -1) if self.kind == "regression" else output
        targets = targets.reshape(output.shape).astype(output.dtype)
        return xp.moveaxis(output, self.axis, -1), xp.moveaxis(targets, self.axis, -1)

    def _losses(self, xp: Any, output: Any, targets: Any) -> Any:
        if self.kind == "classes":
            return -xp.take_along_axis(log_softmax(xp, output), targets, -1)
        if self.kind == "probabilities":
            return -xp.where(targets > 0, targets * log_softmax(xp, output), 0).sum(-1)
        if self.kind == "regression":
            return ((output - targets) / xp.asarray(self.scale, output.dtype)) ** 2
        return xp.logaddexp(output, 0) - targets * output

    def _sums(self, xp: Any, output: Any, targets: Any) -> Any:
        """For each example: its weighted losses, their weights, its second figures, and what those are divided by."""
        output, targets = self._paired(xp, output, targets)
        counted = xp.ones(targets.shape, bool) if self.ignored is None else targets != self.ignored
        targets = xp.where(counted, targets, 0)
        weights = counted.astype(output.dtype)
        if self.class_weights is not None:
            weights *= xp.asarray(self.class_weights, output.dtype)[targets.astype("int32")]
        if self.kind == "probabilities":
            second, weights, counted = output.argmax(-1) == targets.argmax(-1), weights[..., 0], counted[..., 0]
        elif self.kind == "classes":
            second = output.argmax(-1, keepdims=True) == targets
        elif self.kind == "regression":
            second = xp.abs(output - targets)
        else:
            second = (output > 0) == (targets > 0.5) if self.kind == "binary" else 2 * (output > 0) * targets
        losses = xp.where(counted, self._losses(xp, output, targets), 0)
        count = (output > 0) + targets if self.kind == "labels" else counted
        parts = losses * weights, weights, second * counted, count
        return xp.stack([part.astype(output.dtype).reshape(len(output), -1).sum(1) for part in parts])


def log_softmax(xp: Any, logits: Any, axis: int = -1) -> Any:
    shifted = logits - logits.max(axis, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))


def fit_for(
    model: Model, name: str, sample: Any, targets: np.ndarray, asked: str | None, ignored: float | None = None
) -> Fit:
    """For the value `name` as the model gives it. Integer targets, or a final softmax, mean classification."""
    last = getattr(ending(model.program, name), "kind", None)
    if ignored is not None:
        targets = np.where(targets == ignored, np.zeros_like(targets), targets)
    if not is_float(sample.dtype):
        raise GraphrtError(f"{name!r} is {sample.dtype}, which has no gradient. Choose earlier scores with --fetch.")
    shapes = f"For one example, {name!r} has shape {list(sample.shape[1:])} and the target {list(targets.shape[1:])}."
    alike = _squeezed(sample.shape[1:]) == _squeezed(targets.shape[1:])
    labels = targets.dtype.kind != "f" or (last == "sigmoid" and np.isin(targets, (0, 1)).all())
    if asked == "regression" or not (asked or labels or last in ("softmax", "log_softmax")):
        if not alike:
            raise GraphrtError(f"{shapes} Regression needs equal shapes. For class numbers, use --task classification.")
        return Fit(name, "regression", ignored=ignored)

    axes = class_axes(np.exp(sample) if last == "log_softmax" else sample)
    squashed = holds_probabilities(model.program, name, sample)
    if not alike:
        axis = _axis_for_labels(sample.shape, axes, targets, shapes)
        return Fit(name, "classes", axis, squashed, sample.shape[axis], ignored)
    if targets.min() < 0 or targets.max() > 1:
        raise GraphrtError(
            f"{shapes} For classification such targets must lie in 0..1, but they span "
            f"{targets.min()}..{targets.max()}. To fit them as quantities, use --task regression."
        )
    targets = targets.reshape(len(targets), *sample.shape[1:])
    if last != "sigmoid" and axes and sums_to_one(targets, axes[0]):
        if ignored is not None:
            raise GraphrtError(f"{shapes} A label can be ignored only among class numbers, not in one-hot targets.")
        return Fit(name, "probabilities", axes[0], squashed)
    if last in ("softmax", "log_softmax"):
        raise GraphrtError(f"{name!r} comes from a softmax, so targets of its shape must sum to 1 over the classes.")
    return Fit(name, "binary", squashed=squashed, ignored=ignored)


def giving_logits(model: Model, name: str) -> Model:
    """A probability that has rounded to 0 has no gradient, and its logarithm is infinite. Logits have neither fault."""
    program = model.program
    last = ending(program, name)
    if last is None or last.kind not in ("softmax", "sigmoid"):
        return model
    logits = replace(last, kind="log_softmax" if last.kind == "softmax" else "identity")
    return variant(model, replace(program, ops=tuple(logits if op is last else op for op in program.ops)))


def _widened(output: Any) -> Any:
    return output if output.dtype.itemsize >= 4 else output.astype("float32")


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


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
