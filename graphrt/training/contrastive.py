"""Embeddings that bring the two texts of a pair together, and keep other pairs' texts apart."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.kernels.operands import widened
from graphrt.model import Model
from graphrt.training.dataset import Dataset
from graphrt.training.front import Front
from graphrt.training.history import Figures

SCALE = 20.0  # Of the cosines, before the softmax.
POOL = 1024  # The most held-out pairs that compete with each other.


@dataclass(frozen=True, eq=False)
class Pairs:
    """`output` has a vector for each first text, then one for each second. Targets hold a number for each text."""

    model: Model
    output: str

    @property
    def description(self) -> str:
        return f"Contrastive learning on {self.output!r}"

    def loss(self, outputs: dict[str, Any], targets: Any) -> tuple[Any, dict[str, Any]]:
        vectors = outputs[self.output]
        loss, recall = _measure(vectors.reshape(2, len(targets), -1), targets)
        return loss, {"recall at 1": recall}

    def figures(self, model: Model, data: Dataset, batch_size: int, front: Front | None = None) -> Figures:
        batches, totals = data.in_order(batch_size, front), np.zeros(2)
        count = data.batches_per_epoch(batch_size)
        for pool in np.array_split(np.arange(count), min(-(-len(data) // POOL), count)):
            vectors, texts = [], []
            for (inputs, targets), size in itertools.islice(batches, len(pool)):
                output = model.run(inputs, [self.output], seed=0)[self.output]
                vectors.append(output.reshape(2, len(targets), -1)[:, :size])
                texts.append(targets[:size])
            totals += np.array(_measure(np.concatenate(vectors, 1), np.concatenate(texts))) * sum(map(len, texts))
        return dict(zip(("loss", "recall at 1"), (totals / len(data)).tolist(), strict=True))


@jax.jit
def _measure(vectors: Any, texts: Any) -> tuple[Any, Any]:
    """The cross-entropy of finding each text's partner, both ways; and the share of first texts that find theirs.

    Two pairs that share a text are not rivals.
    """
    vectors = widened(vectors)
    first, second = vectors * jax.lax.rsqrt((vectors * vectors).sum(-1, keepdims=True) + 1e-12)
    rivals = (texts[:, None] != texts[None]).all(-1)
    cosines = jnp.matmul(first, second.T, precision="highest")
    scores = jnp.where(rivals | jnp.eye(len(texts), dtype=bool), SCALE * cosines, -jnp.inf)
    loss = -sum(jnp.diagonal(jax.nn.log_softmax(scores, axis)).mean() for axis in (0, 1)) / 2
    return loss, (jnp.diagonal(cosines) > jnp.where(rivals, cosines, -jnp.inf).max(1)).mean()
