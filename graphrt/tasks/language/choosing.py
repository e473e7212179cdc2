"""From logits to the next token, and from tokens to a stream of text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.options import Options

MOST_TOKENS = 256
_CONTEXT = 4  # Tokens. Whether one starts with a space, or ends a character, depends on those before it.


def chosen(logits: np.ndarray, seen: Sequence[int], options: Options, rng: Any) -> int:
    """As in transformers, the penalty comes first, then the temperature, top-k and top-p. It may change `logits`."""
    if (penalty := options.repetition_penalty) and penalty != 1:
        repeated = np.unique(seen)
        logits[repeated] = np.where(logits[repeated] > 0, logits[repeated] / penalty, logits[repeated] * penalty)
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise GraphrtError(f"The model gives the logit {logits[best]}. Its weights are damaged, or overflow its dtype.")
    if not options.temperature:
        return best
    words = np.arange(len(logits))
    if options.top_k and options.top_k < len(logits):
        words = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
    with np.errstate(over="ignore"):
        weights = np.exp((logits[words].astype(np.float64) - float(logits[best])) / options.temperature)
    if options.top_p is not None and options.top_p < 1:
        total = weights.sum()
        likely = np.flatnonzero(weights >= min(total * (1 - options.top_p) / len(weights), 1))  # Spares most sorting.
        order = likely[np.argsort(-weights[likely], kind="stable")]
        order = order[: np.searchsorted(weights[order].cumsum(), options.top_p * total) + 1]
        words, weights = words[order], weights[order]
    sums = weights.cumsum()
    return int(words[np.searchsorted(sums, rng.random() * sums[-1], side="right")])


@dataclass
class TextStream:
    """It holds back half a character, and what may turn out to start a stop text."""

    tokenizer: Any
    stops: Sequence[str]
    tokens: list[int]  # Those whose text is not known yet, after `known` others.
    known: int
    held: str = ""
    stopped: bool = False

    @staticmethod
    def after(tokenizer: Any, stops: Sequence[str], prompt: Sequence[int]) -> "TextStream":
        return TextStream(tokenizer, stops, list(prompt[-_CONTEXT:]), len(prompt[-_CONTEXT:]))

    def added(self, token: int) -> str:
        self.tokens.append(token)
        return self._released(last=False)

    def ended(self) -> str:
        return "" if self.stopped else self._released(last=True)

    def _released(self, last: bool) -> str:
        before, after = self.tokenizer.decode(self.tokens[: self.known]), self.tokenizer.decode(self.tokens)
        if last or (len(after) > len(before) and not after.endswith("\ufffd")):
            self.held += after[len(before) :]
            self.tokens = self.tokens[self.known :]
            self.known = len(self.tokens)
        if found := [at for at in map(self.held.find, self.stops) if at >= 0]:
            self.stopped = True
            return self.held[: min(found)]
        starts = (at for at in range(len(self.held)) if any(stop.startswith(self.held[at:]) for stop in self.stops))
        end = len(self.held) if last else next(starts, len(self.held))
        text, self.held = self.held[:end], self.held[end:]
        return text
