"""`generate`, and the same for a batch of prompts."""

import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.language.choosing import MOST_TOKENS, TextStream, chosen
from graphrt.tasks.language.decoder import Cache, Decoder
from graphrt.tasks.language.settings import recipe_of
from graphrt.tasks.language.tokens import Language
from graphrt.tasks.options import GENERATION_OPTIONS, Options, options_from, refuse_unused
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import open_source

BATCH_SIZE = 8


def generate(
    model: Any,
    prompt: Any,
    max_tokens: int = MOST_TOKENS,
    temperature: float = 0,
    seed: int | None = None,
    **options: Any,
) -> Iterator[str]:
    """The text that a language model continues `prompt` with, piece by piece. `model` is a path or a Model.

    A text is continued as it is. A list of messages, such as [{"role": "user", "content": "Hi"}], goes through the
    model's chat template. A Model keeps the cache of its last call, so the next turn of a conversation reads only what
    is new. With a `temperature` above 0, tokens are drawn at random: the same ones, given a `seed`. Further `options`
    are `top_k`, `top_p`, `repetition_penalty`, `stop` (one text or several), `tokenizer` and `threads`.
    """
    talk = Talk(model, max_tokens=max_tokens, temperature=temperature, seed=seed, **options)
    return talk.answer(prompt)


class Talk:
    """A model with the options of `generate`."""

    def __init__(self, model: Any, **given: Any) -> None:
        seed = int.from_bytes(os.urandom(8), "little") if given.get("seed") is None else given["seed"]
        self.options, loading = options_from(given | {"seed": seed})
        refuse_unused(self.options, (*GENERATION_OPTIONS, "tokenizer"), "generating")
        if loading.get("device", "cpu") != "cpu" or loading.get("executor") == "compiled":
            raise GraphrtError(
                "Text is generated on the CPU, by the direct executor. Leave out --device and --executor."
            )
        source = open_source(model, loading if isinstance(model, Model) else loading | {"device": "cpu"})
        self.speaker = speaker_for(source.model, recipe_of(source, self.options))

    def answer(self, prompt: Any) -> Iterator[str]:
        """A bad prompt is refused at once, and not when the first piece is asked for."""
        return self.speaker.streamed(_Answer(self.speaker.language, prompt, self.options))


class _Answer:
    """One prompt, and what has been chosen after it."""

    def __init__(self, language: Language, prompt: Any, options: Options) -> None:
        self.tokens = language.prompt(prompt)
        self.asked, self.done = len(self.tokens), False
        self._language, self._options = language, options
        self._most = min(self.asked + (options.max_tokens or MOST_TOKENS), language.context or np.inf)
        self._rng = np.random.default_rng(options.seed) if options.temperature else None
        self._stream = TextStream.after(
            language.tokenizer, options.stop, self.tokens if isinstance(prompt, str) else []
        )

    def goes_on(self, logits: np.ndarray) -> str:
        """Choose a token, and give the text that is certain now."""
        self.tokens.append(token := chosen(logits, self.tokens, self._options, self._rng))
        text = "" if token in self._language.stops else self._stream.added(token)
        self.done = token in self._language.stops or self._stream.stopped or len(self.tokens) >= self._most
        return text + self._stream.ended() if self.done else text


class _Turn(NamedTuple):
    cache: Cache
    tokens: list[int]  # The cache has the first of these.
    asked: int  # So many were the prompt.


@dataclass(eq=False)
class Speaker:
    decoder: Decoder
    recipe: Recipe
    language: Language
    _idle: list[_Turn] = field(default_factory=list)  # The last turn, unless a call is using it.

    def streamed(self, answer: _Answer) -> Iterator[str]:
        cache = self._recalled(answer.tokens)
        logits = self.decoder.read(cache, answer.tokens[cache.used :])
        try:
            while True:
                if text := answer.goes_on(logits):
                    yield text
                if answer.done:
                    return
                logits = self.decoder.read(cache, answer.tokens[-1:])
        finally:
            self._idle[:] = [_Turn(cache, answer.tokens, answer.asked)]

    def results(self, prompts: Iterable[Any], options: Options) -> Iterator[dict[str, str] | GraphrtError]:
        prompts, size = iter(prompts), (options.batch_size or BATCH_SIZE) if self.decoder.can_batch else 1
        while chunk := list(itertools.islice(prompts, size)):
            answers: list[_Answer | GraphrtError] = []
            for prompt in chunk:
                try:
                    answers.append(_Answer(self.language, prompt, options))
                except GraphrtError as error:
                    answers.append(error)
            texts = iter(self._together([answer for answer in answers if isinstance(answer, _Answer)]))
            yield from ({"text": next(texts)} if isinstance(answer, _Answer) else answer for answer in answers)

    def _together(self, answers: Sequence[_Answer]) -> list[str]:
        """Each prompt is read alone, so that none is padded. A text that ends leaves the batch."""
        decoder, caches = self.decoder, {answer: self.decoder.start() for answer in answers}
        texts = {answer: answer.goes_on(decoder.read(cache, answer.tokens)) for answer, cache in caches.items()}
        if active := [answer for answer in answers if not answer.done]:
            cache = decoder.joined([*map(caches.pop, active)]) if active[1:] else caches[active[0]]
        while active:
            for answer, logits in zip(
                active, decoder.step(cache, np.array([a.tokens[-1:] for a in active])), strict=True
            ):
                texts[answer] += answer.goes_on(logits[0])
            rows = [row for row, answer in enumerate(active) if not answer.done]
            cache, active = cache.only(rows) if 0 < len(rows) < len(active) else cache, [active[row] for row in rows]
        return list(texts.values())

    def _recalled(self, tokens: list[int]) -> Cache:
        """The last turn's cache, as far as `tokens` repeat it, if they go on from its prompt.

        A cache that was filled in other steps differs in its last bits. So any other prompt starts afresh, and gives
        the same text whatever came before.
        """
        try:
            cache, old, asked = self._idle.pop()
        except IndexError:
            return self.decoder.start()
        same = len(os.path.commonprefix([old[: cache.used], tokens[:-1]]))  # type: ignore[list-item]
        if same < asked or not (self.decoder.can_rewind or same == cache.used):
            return self.decoder.start()
        cache.lengths, cache.used = np.array([same]), same
        return cache


_SPEAKERS: "weakref.WeakKeyDictionary[Any, Speaker]" = weakref.WeakKeyDictionary()


def speaker_for(model: Model, recipe: Recipe) -> Speaker:
    """It lives as long as the model has these weights."""
    speaker = _SPEAKERS.get(weights := model._current_weights())
    if speaker is None or speaker.recipe != recipe:
        decoder = speaker.decoder if speaker else Decoder(model)
        speaker = _SPEAKERS[weights] = Speaker(decoder, recipe, Language(recipe, decoder.layout))
    return speaker
