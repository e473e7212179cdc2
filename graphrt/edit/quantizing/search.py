"""Give up the most harmful roundings until a model is within its bound."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from graphrt.edit.quantizing.measured import Measured, Rounding
from graphrt.edit.quantizing.stages import Values
from graphrt.edit.quantizing.writing import Choice, written
from graphrt.model import Model

Excess = Callable[[Model], float]
"""How many times its bound a model's loss is. A loss is taken to grow as the squared error of the outputs."""

_AIM = 0.85  # Of the bound, so that the next model is seldom just outside.
_LONGEST_STRIDE = 0.1  # The least share of the harm that one round leaves.


class Search:
    """The roundings are ranked once, and only if the model with all of them fails. Errors that are small add up."""

    def __init__(self, measured: Measured, held_out: Sequence[Values]) -> None:
        self._measured, self._held_out = measured, held_out
        self.given_up = 0
        self._take(measured.roundings)

    def meets(self, excess: Excess) -> bool:
        """Go on from the present model to the first whose excess is at most 1, if there is one."""
        while not (found := excess(self.model)) <= 1:
            roundings, harms = zip(*self._ranked, strict=True)
            left = np.cumsum(harms[::-1])[::-1]
            last = max(index for index, item in enumerate(roundings) if item.what == "weight")
            if self.given_up >= last:
                return False
            aim = left[self.given_up] * max(_AIM / found if np.isfinite(found) else 0, _LONGEST_STRIDE)
            self.given_up = min(max(int((left > aim).sum()), self.given_up + 1), last)
            self._take(roundings[self.given_up :])
        return True

    def restart(self) -> None:
        self.given_up = 0
        self._take(self._measured.roundings)

    @cached_property
    def _ranked(self) -> list[tuple[Rounding, float]]:
        return self._measured.ranked(self._held_out)

    def _take(self, roundings: Sequence[Rounding]) -> None:
        self.roundings = set(roundings)
        self.choice: Choice = self._measured.choice(roundings)
        self.model = written(self._measured.model, self.choice)
