"""Reading lines of text, trained with connectionist temporal classification."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.extras import require
from graphrt.kernels.operands import widened
from graphrt.model import Model
from graphrt.training.dataset import Dataset
from graphrt.training.front import Front
from graphrt.training.history import Figures

BLANK = 0  # The class between characters. It also pads the targets.


@dataclass(frozen=True, eq=False)
class Lines:
    """`output` holds logits: [batch, columns, classes]."""

    model: Model
    output: str

    @property
    def description(self) -> str:
        return f"Text recognition (CTC) on {self.output!r}"

    def loss(self, outputs: dict[str, Any], targets: Any) -> tuple[Any, dict[str, Any]]:
        loss, right = _measure(outputs[self.output], targets).mean(1)
        return loss, {"line accuracy": right}

    def figures(self, model: Model, data: Dataset, batch_size: int, front: Front | None = None) -> Figures:
        totals = np.zeros(2)
        for (inputs, targets), count in data.in_order(batch_size, front):
            logits = model.run(inputs, [self.output], seed=0)[self.output]
            totals += np.asarray(self._compiled_measure(logits, targets))[:, :count].sum(1)
        return dict(zip(("loss", "line accuracy"), (totals / len(data)).tolist(), strict=True))

    @functools.cached_property
    def _compiled_measure(self) -> Any:
        return jax.jit(_measure)


def columns_needed(classes: list[int]) -> int:
    """Two equal neighbours need a blank between them."""
    return len(classes) + sum(a == b for a, b in zip(classes, classes[1:], strict=False))


def _measure(logits: Any, targets: Any) -> Any:
    """Each line's loss, and whether its best classes spell its text."""
    logits, targets = widened(logits), targets.astype("int32")
    padding = jnp.zeros(logits.shape[:2], logits.dtype), (targets == BLANK).astype(logits.dtype)
    losses = require("optax", extra="train").ctc_loss(logits, padding[0], targets, padding[1], blank_id=BLANK)
    best = logits.argmax(-1)
    read = (best != BLANK) & (best != jnp.pad(best, ((0, 0), (1, 0)))[:, :-1])
    wanted = jnp.take_along_axis(targets, jnp.clip(read.cumsum(1) - 1, 0, targets.shape[1] - 1), 1)
    right = (read.sum(1) == (targets != BLANK).sum(1)) & (~read | (best == wanted)).all(1)
    return jnp.stack([losses.astype(logits.dtype), right.astype(logits.dtype)])
