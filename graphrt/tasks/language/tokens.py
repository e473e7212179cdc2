"""Texts and chats as tokens, and which of those the model is to learn."""

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.data.texts import tokenizer_of, tokenizing
from graphrt.tasks.fields import text as text_check
from graphrt.tasks.language.layout import Layout
from graphrt.tasks.language.settings import NAMED_TOKENS, settings_in
from graphrt.tasks.recipe import Recipe, Text

if TYPE_CHECKING:
    from graphrt.tasks.language.template import Template

Messages = list[dict[str, Any]]
_TEXT = text_check(1 << 25)
_PRIVATE = range(0xF0000, 0xFFFFE)  # Characters that Unicode leaves to programs.


class Language:
    """A recipe's tokenizer, end tokens, context and template."""

    def __init__(self, recipe: Recipe, layout: Layout) -> None:
        self._text, self.settings = recipe.text or Text(), settings_in(recipe)
        self.tokenizer = self._tokenizer()
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {id_: token.content for id_, token in added.items() if token.special}
        own = self.tokenizer.token_to_id(self.settings.eos_token or "")
        self.ends: tuple[int, ...] = tuple(dict.fromkeys([*([] if own is None else [own]), *self.settings.end_tokens]))
        self.stops = frozenset(self.ends or self._special)  # No special token is text, so without files each one ends.
        self.context = min(filter(None, (self.settings.context, layout.context)), default=None)
        words, known = (layout.logits.type.shape or [None])[-1], self.tokenizer.get_vocab_size(with_added_tokens=False)
        if isinstance(words, int) and words < known:
            raise GraphrtError(
                f"The model's output {layout.logits.name!r} has {words:,} numbers for a token, and the tokenizer has "
                f"{known:,} words. Give its own --tokenizer, or export the model with its head for text generation."
            )

    def prompt(self, item: Any) -> list[int]:
        """The tokens of a text as it is, or of messages up to the start of the answer."""
        if isinstance(item, str):
            tokens = self._encoded(checked_text(item, "The prompt"), add_special_tokens=True).ids
        else:
            messages, hidden = self._hiding_special(checked_messages(item))
            tokens = self._chat_tokens(self._template.rendered(messages, for_answer=True), hidden)[0]
        if not tokens:
            raise GraphrtError("The prompt has no tokens, so there is nothing to continue.")
        if self.context and len(tokens) >= self.context:
            raise GraphrtError(
                f"The prompt has {len(tokens):,} tokens, and the model's context holds {self.context:,} with the "
                "answer. Shorten it."
            )
        return tokens

    def example(self, item: Any, ended: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of a text, of a pair (prompt, completion) or of a chat, and a mask of those to learn.

        A completion is followed by the end token, and so is a text that is `ended`.
        """
        if isinstance(item, list):
            tokens, scored = self._chat_example(item)
        else:
            prompt, completion = ("", item) if isinstance(item, str) else item
            encoding = self._encoded(prompt + completion, add_special_tokens=True)
            tokens, scored = encoding.ids, [not prompt or end > len(prompt) for _, end in encoding.offsets]
            if self.ends and (ended or prompt) and tokens[-1:] != [self.ends[0]]:
                tokens, scored = [*tokens, self.ends[0]], [*scored, True]
        return np.array(tokens, np.int64), np.array(scored, bool) & (np.arange(len(tokens)) > 0)

    def _chat_example(self, given: Messages) -> tuple[list[int], list[bool]]:
        """An answer goes from where the template would let the model speak, up to and with its end token."""
        messages, hidden = self._hiding_special(given)
        whole = self._template.rendered(messages, for_answer=False)
        tokens, offsets = self._chat_tokens(whole, hidden)
        scored, is_end = np.zeros(len(tokens), bool), np.isin(tokens, list(self.stops))
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant":
                asked = self._template.rendered(messages[:index], for_answer=True)
                answered = self._template.rendered(messages[: index + 1], for_answer=False)
                start = len(os.path.commonprefix([asked, whole]))
                end = len(answered) if whole.startswith(answered) else len(whole)
                inside = (offsets[:, 1] > start) & (offsets[:, 0] < end)
                scored |= inside & (np.cumsum(inside & is_end) <= is_end)
        return tokens, scored.tolist()

    def _hiding_special(self, messages: Messages) -> tuple[Messages, dict[int, str]]:
        """A private character stands in for the first of each special token in a message. Gives what each hides."""
        taken = set(re.findall(r"\\U000f[0-9a-f]{4}", ascii(messages)))
        free, marks = (code for code in _PRIVATE if f"\\U{code:08x}" not in taken), dict[str, int]()

        def hidden(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {hidden(key): hidden(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hidden(item) for item in value]
            if not isinstance(value, str):
                return value
            encoding, letters = self._encoded(value, add_special_tokens=False), list(value)
            for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if id_ in self._special and (first := end - len(value[start:end].lstrip())) < end:
                    letters[first] = chr(marks.get(value[first]) or marks.setdefault(value[first], next(free)))
            return "".join(letters)

        return hidden(messages), {code: letter for letter, code in marks.items()}

    def _chat_tokens(self, text: str, hidden: Mapping[int, str]) -> tuple[list[int], np.ndarray]:
        """The ids, and their places in `text`. Between the template's own special tokens, what was hidden is text."""
        encoding = self._encoded(text, add_special_tokens=False)
        pairs = list(zip(encoding.ids, encoding.offsets, strict=True))
        if hidden:
            own = [pair for pair in pairs if self._special.get(pair[0]) == text[slice(*pair[1])].strip()]
            pairs, start = [], 0
            for token in (*own, None):
                part = text[start : token[1][0] if token else None].translate(hidden)
                plain = self._plain.encode(part, add_special_tokens=False)
                pairs += [(i, (start + a, start + b)) for i, (a, b) in zip(plain.ids, plain.offsets, strict=True)]
                pairs, start = (pairs + [token], token[1][1]) if token else (pairs, start)
        return [id_ for id_, _ in pairs], np.array([offsets for _, offsets in pairs], int).reshape(-1, 2)

    @functools.cached_property
    def _template(self) -> "Template":
        if not self.settings.chat_template:
            raise GraphrtError(
                "The model has no chat template, so it cannot take messages. Give a plain text, or put the model's "
                "tokenizer_config.json or chat_template.jinja beside it."
            )
        from graphrt.tasks.language.template import Template

        names = {name: token for name in NAMED_TOKENS if (token := getattr(self.settings, name))}
        return Template(self.settings.chat_template, names)

    @functools.cached_property
    def _plain(self) -> Any:
        """A tokenizer that reads special tokens as text."""
        tokenizer = self._tokenizer()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _tokenizer(self) -> Any:
        tokenizer = tokenizer_of(self._text)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def _encoded(self, text: str, add_special_tokens: bool) -> Any:
        with tokenizing("The text cannot be tokenised"):
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def checked_text(value: Any, what: str) -> str:
    if not _TEXT.accepts(value):
        raise GraphrtError(f"{what} is {ascii(value)[:60]}, but must be {_TEXT.wanted}.")
    return value


def checked_messages(value: Any) -> Messages:
    """A content may also be a list of parts of the type "text". Other keys are the template's to read."""
    if not (isinstance(value, Sequence) and value and all(isinstance(message, Mapping) for message in value)):
        raise GraphrtError(
            f'Messages are a list such as [{{"role": "user", "content": "Hi"}}], but got {ascii(value)[:60]}.'
        )
    messages = []
    for number, message in zip(itertools.count(1), value):
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "".join(checked_text(part["text"], f"A part of message {number}") for part in content)
        content = "" if content is None and "tool_calls" in message else content
        parts = {"role": message.get("role"), "content": content}
        messages.append({**message, **{k: checked_text(v, f"The {k} of message {number}") for k, v in parts.items()}})
    return messages
