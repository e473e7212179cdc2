"""The losses of dense heads and of queries. Each first decides which candidates answer for which object.

The targets are `labels` [batch, objects] and `boxes` [batch, objects, 4], in the input's pixels. The losses are sums
over the batch, divided by what is to be found in it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.extras import require
from graphrt.tasks.detection.batches import IGNORED
from graphrt.tasks.detection.boxes import area, centred, overlap, shared_area
from graphrt.tasks.detection.layout import Candidates, Grid

_ANSWERING = 10  # So many cells answer for each object.
_NO_OBJECT_WEIGHT = 0.1


def dense_loss(found: Candidates, grid: Grid, labels: Any, boxes: Any) -> Any:
    """Task-aligned learning (Feng et al., 2021): a score learns to say how well its box fits."""
    fixed = jax.lax.stop_gradient(found)
    inside = _holds(boxes, grid)
    chosen, quality = _aligned(fixed, inside & (labels >= 0)[..., None], labels, boxes)
    wanted = jnp.take_along_axis(boxes, chosen[..., None], 1)
    classes = jax.nn.one_hot(jnp.take_along_axis(labels, chosen, 1), found.scores.shape[-1])
    counted = (quality > 0) | ~(inside & (labels == IGNORED)[..., None]).any(1)
    if found.objectness is None:
        loss = counted * _cross_entropy(found.scores, classes * quality[..., None]).sum(-1)
    else:
        loss = counted * _cross_entropy(found.objectness, quality)
        loss += quality * _cross_entropy(found.scores, classes).sum(-1)
    loss += 2.5 * quality * _misfit(found.boxes, wanted)
    if found.distributions is not None:
        loss += 0.5 * quality * _distribution_loss(found.distributions, grid, wanted)
    return loss.sum() / jnp.maximum(quality.sum(), 1)


def query_loss(found: Candidates, size: tuple[int, int], labels: Any, boxes: Any) -> Any:
    """DETR's (Carion et al., 2020): each object gets one query, so that the costs have the least sum."""
    present, scale = labels >= 0, np.array(size[::-1] * 2, "float32")

    def box_cost(ours: Any, true: Any) -> Any:
        return 5 * jnp.abs((centred(ours) - centred(true)) / scale).sum(-1) + 2 * _misfit(ours, true)

    fixed = jax.lax.stop_gradient(found)
    costs = box_cost(fixed.boxes[:, None], boxes[:, :, None]) - _scores_of(fixed.scores, labels)
    costs = jnp.nan_to_num(jnp.where(present[..., None], costs, 100))  # With a NaN, the search might never end.
    objects, queries = jax.vmap(require("optax", extra="train").assignment.hungarian_algorithm)(costs)
    labels, present = (jnp.take_along_axis(each, objects, 1) for each in (labels, present))
    ours, true = (
        jnp.take_along_axis(*pair, 1) for pair in ((found.boxes, queries[..., None]), (boxes, objects[..., None]))
    )
    count, classes = jnp.maximum(present.sum(), 1), found.scores.shape[-1]
    wanted = jnp.einsum("boq,boc->bqc", jax.nn.one_hot(queries, costs.shape[2]), jax.nn.one_hot(labels, classes))
    if found.nothing is None:
        class_loss = _cross_entropy(found.scores, wanted).sum() / count
    else:
        unused = _NO_OBJECT_WEIGHT * (1 - wanted.sum(-1))
        class_loss = -((wanted * _log(found.scores)).sum() + (unused * _log(found.nothing)).sum())
        class_loss /= wanted.sum() + unused.sum()
    return class_loss + (present * box_cost(ours, true)).sum() / count


def _holds(boxes: Any, grid: Grid) -> Any:
    """[batch, objects, cells]: whether the box holds the cell's centre. None counts as smaller than a cell."""
    shapes = centred(boxes)[:, :, None]
    return (jnp.abs(grid.centres - shapes[..., :2]) <= jnp.maximum(shapes[..., 2:], grid.strides.min()) / 2).all(-1)


def _scores_of(scores: Any, labels: Any) -> Any:
    """[batch, objects, candidates]: the score for the object's class."""
    return jnp.take_along_axis(scores.swapaxes(1, 2), jnp.maximum(labels, 0)[..., None], 1)


def _aligned(found: Candidates, allowed: Any, labels: Any, boxes: Any) -> tuple[Any, Any]:
    """Each cell's object, and the score that it should have. That is 0 for a cell without one."""
    fit = jnp.maximum(overlap(found.boxes[:, None], boxes[:, :, None]), 1e-6)
    merit = jnp.where(allowed, _log(_scores_of(found.confidences, labels)) / 2 + 6 * jnp.log(fit), -1e4)
    best, _ = jax.lax.top_k(merit, min(_ANSWERING, merit.shape[2]))
    answers = allowed & (merit >= best.min(2, keepdims=True))  # For a slice of `best`, XLA would sort all.
    chosen = jnp.where(answers, fit, 0).argmax(1)
    answers &= chosen[:, None] == jnp.arange(labels.shape[1])[:, None]
    merit = jnp.where(answers, merit, -1e4)
    best_fit = jnp.maximum((fit * answers).max(2, keepdims=True), 0.1)  # Else an object that is missed teaches nothing.
    return chosen, (answers * jnp.exp(merit - merit.max(2, keepdims=True)) * best_fit).max(1)


def _misfit(a: Any, b: Any) -> Any:
    """One less the generalised intersection over union, which has a slope also where the boxes are apart."""
    hull = jnp.concatenate([jnp.minimum(a[..., :2], b[..., :2]), jnp.maximum(a[..., 2:], b[..., 2:])], -1)
    union = area(a) + area(b) - shared_area(a, b)
    return 2 - overlap(a, b) - union / jnp.maximum(area(hull), 1e-9)


def _distribution_loss(logits: Any, grid: Grid, boxes: Any) -> Any:
    """The cross-entropy with the two bins on either side of each true distance (Li et al., 2020)."""
    distances = jnp.concatenate([grid.centres - boxes[..., :2], boxes[..., 2:] - grid.centres], -1)
    bins = jnp.arange(logits.shape[-1])
    places = jnp.clip(distances / grid.strides[:, None], 0, len(bins) - 1)[..., None]
    return -(jnp.maximum(1 - jnp.abs(bins - places), 0) * jax.nn.log_softmax(logits)).sum(-1).mean(-1)


def _cross_entropy(probabilities: Any, wanted: Any) -> Any:
    return -wanted * _log(probabilities) - (1 - wanted) * _log(1 - probabilities)


def _log(probabilities: Any) -> Any:
    return jnp.log(jnp.maximum(probabilities, 1e-18))
