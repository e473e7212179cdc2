"""Chats, completions and texts to learn from: reading them, and their perplexity."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.data.tables import Match, objects_in, read_table
from graphrt.tasks.examples import Example
from graphrt.tasks.language.decoder import Decoder
from graphrt.tasks.language.tokens import Language, checked_messages, checked_text
from graphrt.tasks.task import MOST_MISTAKES, Mistake, Report

_FORMS = "Give JSON Lines with `messages`, with `prompt` and `completion`, or with `text`."
Window = tuple[np.ndarray, np.ndarray]  # Tokens, and a mask of those that count.


def examples_in(path: Path) -> Iterator[Example]:
    """An item is a list of messages, a pair (prompt, completion) or a text. It holds the answers too."""
    if path.is_dir():
        raise GraphrtError(f"{path} is a folder, and a language model learns from a file. {_FORMS}")
    records: Iterable[tuple[str, Mapping[str, Any]]] = objects_in(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        names, rows = read_table(path, _columns)
        records = ((where, dict(zip(names, cells, strict=True))) for where, cells in rows)
    for where, record in records:
        try:
            item = _item({key.lower(): value for key, value in record.items() if value is not None})
        except GraphrtError as error:
            raise GraphrtError(f"{where}: {error}") from None
        yield Example(item, None, where)


def prompts_in(path: Path) -> Iterator[Any]:
    """Each line's messages, prompt or text. A chat's last answer is left for the model to give."""
    for where, record in objects_in(path):
        prompt = next((record[key] for key in ("messages", "prompt", "text") if record.get(key) is not None), None)
        if prompt is None:
            raise GraphrtError(f"{where} has no `messages`, `prompt` or `text`.")
        last = prompt[-1] if isinstance(prompt, list) and prompt else None
        yield prompt[:-1] if isinstance(last, dict) and last.get("role") == "assistant" else prompt


def windows_of(language: Language, example: Example, longest: int | None, ended: bool = False) -> list[Window]:
    """A long text goes in windows, each of which starts with the last token of the one before. No chat is cut."""
    try:
        tokens, scored = language.example(example.item, ended)
    except GraphrtError as error:
        raise GraphrtError(f"{example.where}: {error}") from None
    longest = min(filter(None, (longest, language.context)), default=len(tokens))
    if not scored.any():
        return []
    if len(tokens) > longest and not (isinstance(example.item, str) and longest > 1):
        advice = "Shorten it" if longest == language.context else "Shorten it, or raise --max-length"
        raise GraphrtError(f"{example.where} has {len(tokens):,} tokens, and the limit is {longest:,}. {advice}.")
    parts = (slice(start, start + longest) for start in range(0, len(tokens) - 1, longest - 1))
    return [(tokens[part], scored[part] & (np.arange(len(tokens[part])) > 0)) for part in parts]


def perplexity_report(decoder: Decoder, language: Language, examples: Iterable[Example], longest: int | None) -> Report:
    """Each token that counts weighs the same, whichever example it is in."""
    total, count, worst = 0.0, 0, list[Mistake]()
    for example in examples:
        if losses := [part for each in windows_of(language, example, longest) for part in decoder.losses(*each)]:
            own = np.concatenate(losses).astype(np.float64)
            total, count = total + own.sum(), count + len(own)
            mistake = Mistake(own.mean(), example.where, _answer(example.item)[:80], f"a loss of {own.mean():.3g}")
            worst = heapq.nlargest(MOST_MISTAKES, [*worst, mistake])
    if not count:
        raise GraphrtError("No example has a token to predict: a text needs at least two.")
    figures = {"loss": float(total / count), "perplexity": math.exp(min(total / count, 700))}
    return Report(figures, "perplexity", mistakes=worst, better="lower")


def _item(record: Mapping[str, Any]) -> Any:
    prompt, completion = record.get("prompt"), record.get("completion")
    joined = prompt + completion if isinstance(prompt, list) and isinstance(completion, list) else None
    if (chat := record.get("messages", joined)) is not None:
        messages = checked_messages(chat)
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise GraphrtError('No message after the first has the role "assistant", so there is nothing to learn.')
        return messages
    if "prompt" in record and "completion" in record:
        return checked_text(prompt, "The prompt"), checked_text(completion, "The completion")
    if "text" in record:
        return checked_text(record["text"], "The text")
    raise GraphrtError(f"It has {', '.join(map(repr, list(record)[:6])) or 'no values'}. {_FORMS}")


def _columns(header: Sequence[str]) -> Match:
    names = [name.lower() for name in header]
    for wanted in (("prompt", "completion"), ("text",)):
        if set(wanted) <= set(names):
            return Match([names.index(name) for name in wanted], len(wanted))
    raise GraphrtError("A table needs the columns `prompt` and `completion`, or `text`.")


def _answer(item: Any) -> str:
    return item if isinstance(item, str) else item[1] if isinstance(item, tuple) else item[-1]["content"]
