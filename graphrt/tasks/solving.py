"""A linear head, solved for on the features below it. A few dozen steps of Adam leave such a head far from its best."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from scipy.optimize import minimize

from graphrt.model import Model
from graphrt.tasks.dataset import Batch
from graphrt.tasks.heads import linear_head
from graphrt.tasks.source import variant
from graphrt.tasks.task import Job
from graphrt.training.tuning import Tuning

_PENALTIES = (
    1000,
    300,
    100,
    30,
    10,
    3,
    1,
    0.3,
    0.1,
    0.03,
    0.01,
)  # Against the sum of the losses, for features of size 1.
_MOST_FEATURES = 1 << 25  # Numbers. With more examples than that, Adam has had steps enough.
_MOST_PRODUCTS = 1 << 31  # For one pass over them.


def solved_head(job: Job, tuning: Tuning, params: Mapping[str, Any], size: int, seed: int) -> dict[str, np.ndarray]:
    """The parameters of a head that is new, or is all that trains; or nothing, if it is not a plain layer.

    They minimise the loss plus a penalty on their distance from the start, as in a logistic or a ridge regression.
    The penalty is the one that gives the least held-out loss.
    """
    head, output = linear_head(job.trained, job.fetch[0]), job.fetch[0]
    names = {head.weight, head.bias} - {None} if head else set()
    if not (head and job.held_out and names <= tuning.weights.keys() and (job.head or names == tuning.weights.keys())):
        return {}
    start = np.moveaxis(np.asarray(job.trained.params[head.weight]), head.axis, 0)
    classes, width = len(start), start[0].size
    if (count := len(job.batches) + len(job.held_out)) * width > _MOST_FEATURES or count * start.size > _MOST_PRODUCTS:
        return {}
    model = variant(job.trained, tuning.program, params)
    batches = job.batches.shuffled(size, seed, range(job.batches.batches_per_epoch(size)), tuning.front)
    x, y = _features(model, head.features, ((batch, size) for batch in batches))
    held_x, held_y = _features(model, head.features, job.held_out.in_order(size, tuning.front))
    if x.shape[1] != width:
        return {}

    centre = x.mean(0) if head.bias else np.zeros(width, np.float32)
    spread = np.sqrt(np.mean((x - centre) ** 2)) or 1
    x, held_x = (x - centre) / spread, (held_x - centre) / spread
    unit = np.broadcast_to(np.ravel(job.scales.get(head.weight, 1.0)), classes)
    weight = start.reshape(classes, width).T.astype(np.float64) * spread
    bias = np.ravel(job.trained.params[head.bias]) + centre @ weight / spread if head.bias else np.zeros(classes)
    loss = jax.jit(jax.value_and_grad(lambda scores, targets: job.loss({output: scores}, targets)[0]))

    def moved(change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = change.reshape(width + 1, classes) * unit
        return weight + rows[:-1], bias + rows[-1] * bool(head.bias)

    def loss_on(features: np.ndarray, targets: np.ndarray, change: np.ndarray) -> tuple[Any, Any]:
        matrix, offsets = moved(change)
        return loss(features @ matrix.astype(features.dtype) + offsets, targets)

    def objective(change: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        value, slopes = map(np.asarray, loss_on(x, y, change))
        slopes, penalised = slopes * unit, change[:-classes]
        gradient = np.append(
            (x.T @ slopes.astype(x.dtype)).ravel() + penalty * penalised, slopes.sum(0) * bool(head.bias)
        )
        return value + penalty * (penalised @ penalised) / 2, gradient

    change = best = np.zeros((width + 1) * classes)
    least = np.inf
    for penalty in _PENALTIES:
        share = penalty / len(x) / (classes if y.size > len(y) else 1)  # The loss is a mean over every target.
        change = minimize(objective, change, (share,), "L-BFGS-B", jac=True, options={"maxiter": 100}).x
        if (held := float(loss_on(held_x, held_y, change)[0])) < least:
            best, least = change, held
        elif held > 1.1 * least:
            break
    matrix, offsets = moved(best)
    solved = {head.weight: np.moveaxis((matrix / spread).T.reshape(start.shape), 0, head.axis)}
    solved |= {head.bias: (offsets - centre @ matrix / spread).reshape(params[head.bias].shape)} if head.bias else {}
    return {name: np.ascontiguousarray(array, params[name].dtype) for name, array in solved.items()}


def _features(model: Model, name: str, batches: Iterable[tuple[Batch, int]]) -> tuple[np.ndarray, np.ndarray]:
    features, labels = [], []
    for (inputs, targets), count in batches:
        features.append(model.run(inputs, [name], seed=0)[name].reshape(len(targets), -1)[:count].astype(np.float32))
        labels.append(targets[:count])
    return np.concatenate(features), np.concatenate(labels)
