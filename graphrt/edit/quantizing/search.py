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
_CLOSE = 0.7  # Of the bound: near enough to stop.
_LONGEST_STRIDE = 0.1  # The least share of the harm that one round leaves.


class Search:
    """The roundings are ranked once, and only if the model with all of them fails. Errors that are small add up."""

    def __init__(self, measured: Measured, held_out: Sequence[Values]) -> None:
        self._measured, self._held_out = measured, held_out
        self.give_up(0)

    def meets(self, excess: Excess, steps_back: int = 0) -> bool:
        """Go on from the present model to one whose excess is at most 1, if there is one.

        Where that overshoots by far, halve the way back to the last model that failed, up to `steps_back` times.
        """
        failed = self.given_up
        while not (found := excess(self.model)) <= 1:
            roundings, harms = zip(*self._ranked, strict=True)
            left, failed = np.cumsum(harms[::-1])[::-1], self.given_up
            last = max(index for index, item in enumerate(roundings) if item.what == "weight")
            if failed >= last:
                return False
            aim = left[failed] * max(_AIM / found if np.isfinite(found) else 0, _LONGEST_STRIDE)
            self.give_up(min(max(int((left > aim).sum()), failed + 1), last))
        passed = self.given_up
        while steps_back and passed - failed > 1 and found < _CLOSE:
            steps_back -= 1
            self.give_up(middle := (failed + passed) // 2)
            if (tried := excess(self.model)) <= 1:
                passed, found = middle, tried
            else:
                failed = middle
        if self.given_up != passed:
            self.give_up(passed)
        return True

    def give_up(self, count: int) -> None:
        """Take the model without the `count` worst roundings."""
        roundings = [item for item, _ in self._ranked[count:]] if count else self._measured.roundings
        self.given_up, self.roundings = count, set(roundings)
        self.choice: Choice = self._measured.choice(roundings)
        self.model = written(self._measured.model, self.choice)

    @cached_property
    def _ranked(self) -> list[tuple[Rounding, float]]:
        return self._measured.ranked(self._held_out)
