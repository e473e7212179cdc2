"""Calling the user's loss: in a step, and on held-out batches."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.training.history import Figures


def figures_of(
    loss: Callable[..., Any], outputs: Any, targets: Any, weights: Mapping[str, Any], extra: Collection[str], key: Any
) -> dict[str, Any]:
    """The value of `loss` under the name "loss", and its metrics. `extra` names the weights outside the model."""
    offered = {
        "params": {name: value for name, value in weights.items() if name not in extra},
        "extra": {name: value for name, value in weights.items() if name in extra},
        "key": key,
    }
    result = loss(outputs, targets, **_asked_for(loss, offered))
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    value, metrics = result if paired else (result, {})
    for name, metric in metrics.items():
        if not isinstance(name, str) or name in ("loss", "step", "epoch") or np.shape(metric) != ():
            raise GraphrtError(
                f"The loss returned the metric {name!r}, of shape {list(np.shape(metric))}. "
                "A metric is one number, under a name other than 'loss', 'step' and 'epoch'."
            )
    return {"loss": _scalar(value), **metrics}


def weighted_means(batches: Iterable[tuple[Mapping[str, Any], int]]) -> Figures:
    """The means of figures that each come with the number of examples behind them."""
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for figures, count in batches:
        for name, value in figures.items():
            sums[name] = sums.get(name, 0.0) + float(value) * count
            counts[name] += count
    return {name: total / max(counts[name], 1) for name, total in sums.items()}


def examples_in(inputs: Mapping[str, Any]) -> int:
    """The size of a batch: the first dim of its first input that has one."""
    return next((len(value) for value in inputs.values() if isinstance(value, list) or np.ndim(value)), 1)


def _asked_for(loss: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(loss)
    asked = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(None, None, **asked)
    except TypeError as error:
        raise GraphrtError(
            f"The loss takes {signature}. It must take (outputs, targets), and then any of `extra`, `params` and `key`."
        ) from error
    if offered["extra"] and "extra" not in asked:
        raise GraphrtError("There are extra parameters, but the loss has no argument named `extra` to get them by.")
    return asked


def _scalar(loss: Any) -> Any:
    if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, jnp.floating):
        found = f"{loss.dtype}{list(loss.shape)}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise GraphrtError(
            f"The loss must return one float, such as the mean over the batch, but returned {found}. "
            "With metrics, return a pair: (loss, {name: number})."
        )
    return loss
