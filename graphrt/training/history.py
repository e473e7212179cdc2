"""What a run has seen so far: its losses, the figures of each epoch, and the weights of the best one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from graphrt.errors import GraphrtError

Figures: TypeAlias = dict[str, float]
HELD_OUT = "validation_"  # Starts the name of a figure that was measured on held-out examples.
_LOWER = {"loss", "error", "mse", "rmse", "mae", "perplexity", "cer", "wer"}
_HIGHER = {"accuracy", "acc", "f1", "precision", "recall", "auc", "map", "iou", "dice", "correlation"}
_NEUTRAL = {"mean", "absolute", "squared", "top", "at", "rate", "line", "word", "character", "pixel", "macro", "micro"}


@dataclass
class History:
    monitor: str = "loss"  # The held-out figure that decides which epoch is the best.
    patience: int | None = None
    better: str = "lower"
    losses: list[float] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)  # The digest of each step's batch, or 0 where it is not known.
    epochs: list[Figures] = field(default_factory=list)
    best: dict[str, np.ndarray] = field(default_factory=dict)
    best_step: int | None = None

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def unreported(self) -> bool:
        """Whether there have been steps since the last epoch's figures."""
        return self.steps > (self.epochs[-1]["step"] if self.epochs else 0)

    @property
    def best_epoch(self) -> Figures | None:
        return next((figures for figures in self.epochs if figures["step"] == self.best_step), None)

    @property
    def out_of_patience(self) -> bool:
        if self.patience is None or self.best_step is None:
            return False
        return sum(figures["step"] > self.best_step for figures in self.epochs) >= self.patience

    def add_epoch(self, figures: Figures, held_out: Figures, weights: dict[str, np.ndarray]) -> Figures:
        """Record an epoch. If none was better on the held-out examples, its `weights` are kept."""
        figures = figures | {HELD_OUT + name: value for name, value in held_out.items()}
        if held_out:
            require_figure(self.monitor, held_out)
            if self.is_best(figures):
                self.best, self.best_step = weights, self.steps
        self.epochs.append(figures)
        return figures

    def is_best(self, figures: Figures) -> bool:
        """Whether an epoch is better than the one that is kept."""
        rank, best = self._rank(figures), self.best_epoch
        return all(map(math.isfinite, rank)) and (best is None or rank < self._rank(best))

    def _rank(self, figures: Figures) -> tuple[float, float]:
        """Lower is better. The loss breaks a tie."""
        sign = 1 if self.better == "lower" else -1
        return sign * figures.get(HELD_OUT + self.monitor, sign * math.inf), figures.get(HELD_OUT + "loss", math.inf)


def direction(monitor: str, better: str | None) -> str:
    """Which way a figure improves. That is known only if every word of its name is."""
    if better is None:
        words = set(re.findall("f1|[^\\W\\d_]+", str(monitor).lower())) - _NEUTRAL
        better = "lower" if words and words <= _LOWER else "higher" if words and words <= _HIGHER else None
    if better not in ("lower", "higher"):
        raise GraphrtError(f'Say which way {monitor!r} improves, with `better="lower"` or `better="higher"`.')
    return better


def require_figure(monitor: str, figures: Mapping[str, float]) -> None:
    if monitor not in figures:
        raise GraphrtError(f"`monitor` is {monitor!r}, but the figures are {', '.join(map(repr, figures))}.")
