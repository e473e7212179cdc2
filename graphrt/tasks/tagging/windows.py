"""A text as words that each have a first token, and as windows of tokens that fit the model."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import is_float
from graphrt.model import Model
from graphrt.tasks.data.texts import Encoder, tokenizer_of, tokenizing
from graphrt.tasks.outputs import sample_size
from graphrt.tasks.recipe import Recipe, Text

_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]")
"""Scripts in which a space need not follow a name: Thai, Lao, Burmese, Khmer, Chinese, Japanese and Korean."""


class Window(NamedTuple):
    tokens: np.ndarray  # A row of ids, and a row of types.
    words: np.ndarray  # Those whose first token it has,
    places: np.ndarray  # and where that is.
    decides: np.ndarray  # A mask of those that no other window shows with more around them.
    owners: np.ndarray  # For each token, which of `words` it belongs to, or -1.


class Split(NamedTuple):
    text: str
    words: np.ndarray  # A start and an end for each, in characters.
    windows: list[Window]


def token_output(model: Model, recipe: Recipe, asked: str | None) -> tuple[str, np.ndarray]:
    """The value that has numbers for each token, with a sample. Scores come before states."""
    assert recipe.text
    inputs = Encoder(model, recipe.text).blank(sample_size(model))
    results, shape = model.run(inputs, [asked] if asked else None), next(iter(inputs.values())).shape
    fitting = [name for name, value in results.items() if np.shape(value)[:-1] == shape and is_float(value.dtype)]
    if not fitting:
        found = ", ".join(f"{name!r} {list(np.shape(value))}" for name, value in results.items())
        raise GraphrtError(
            f"Tagging needs numbers for each token, but for {shape[1]} tokens the model gives {found}. "
            "Name the tokens' states with --fetch."
        )
    name = min(fitting, key=lambda name: results[name].shape[2] != len(recipe.classes))
    return name, results[name]


class Splitter:
    def __init__(self, model: Model, text: Text) -> None:
        self.encoder, self._tokenizer = Encoder(model, text), tokenizer_of(text)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # In a user's text they are text.
        stand_ins = map(self._tokenizer.token_to_id, ("[MASK]", "<mask>", "[UNK]", "<unk>"))
        self.hidden: int | None = next((number for number in stand_ins if number is not None), None)

    def split(self, item: Any) -> Split:
        """`item` is a text, or a list of words."""
        given = list(item) if isinstance(item, list | tuple) else [item]
        if not all(isinstance(part, str) for part in given):
            raise GraphrtError(f"The model takes a text or a list of words, but got {item!r:.60}.")
        text, how = " ".join(given), self.encoder.text
        shown = "".join(low if len(low := c.lower()) == 1 else c for c in text) if how.lower_case else text
        with tokenizing("The text cannot be tokenised"):
            encoding = self._tokenizer.encode(how.prefix + shown)
        offsets = np.array(encoding.offsets, int).reshape(-1, 2) - len(how.prefix)
        own = [at for at, part in enumerate(encoding.sequence_ids) if part is not None and offsets[at, 1] > 0]
        pieces = [(at, *_trimmed(text, *offsets[at].clip(0))) for at in own]
        pieces = [piece for piece in pieces if piece[1] < piece[2]]
        words = list(_found_words(text, pieces) if isinstance(item, str) else _given_words(given, pieces))
        if not words:
            return Split(text, np.zeros((0, 2), int), [])
        firsts, tokens = np.array([word[0] for word in words]), np.array([encoding.ids, encoding.type_ids], np.int32)
        return Split(text, np.array(words)[:, 1:], list(self._windows(tokens, own[0], own[-1] + 1, firsts)))

    def _windows(self, tokens: np.ndarray, start: int, end: int, firsts: np.ndarray) -> Iterator[Window]:
        """The text's own tokens lie from `start` to `end`. Those around them go into every window."""
        if (room := self.encoder.longest - start - (tokens.shape[1] - end)) < 1:
            raise GraphrtError(f"A length of {self.encoder.longest} tokens leaves no room for a text.")
        lows = [*range(start, end - room, room - room // 4), max(end - room, start)]  # They overlap by a quarter.
        borders = [start, *((low + room + after) // 2 for low, after in itertools.pairwise(lows)), end]
        for low, (first, last) in zip(lows, itertools.pairwise(borders), strict=True):
            high = min(low + room, end)
            words = np.arange(*np.searchsorted(firsts, [low, high]))
            shown = np.concatenate([tokens[:, :start], tokens[:, low:high], tokens[:, end:]], 1)
            places, owners = firsts[words] - low + start, np.full(shown.shape[1], -1)
            owners[start : start + high - low] = np.searchsorted(firsts[words], np.arange(low, high), "right") - 1
            yield Window(shown, words, places, (firsts[words] >= first) & (firsts[words] < last), owners)


Piece = tuple[int, int, int]  # A token's place, and its start and end in the text. A word is its first token's.


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    covered = text[start:end]
    return end - len(covered.lstrip()), start + len(covered.rstrip())


def _found_words(text: str, pieces: list[Piece]) -> Iterator[Piece]:
    """A word is a run of letters and digits, or any other token. Many tokenizers leave punctuation on their words."""
    word = None
    for at, start, end in pieces:
        if word and (start < word[2] or (start == word[2] and all(map(_is_letter, text[start - 1 : start + 1])))):
            word = (*word[:2], max(end, word[2]))
            continue
        if word:
            yield word
        word = (at, start, end)
    if word:
        yield word


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


def _given_words(words: list[str], pieces: list[Piece]) -> Iterator[Piece]:
    starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
    for number, group in itertools.groupby(pieces, lambda piece: bisect.bisect(starts, piece[1])):
        yield next(group)[0], starts[number - 1], starts[number] - 1
