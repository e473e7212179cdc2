"""Texts with their entities: CoNLL files, and JSON Lines of tokens with tags or of character spans.

An item is a text, or a tuple of words. The characters of words are counted as if one space stood between them.
"""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.tasks.data.tables import lines_of, objects_in
from graphrt.tasks.examples import Example, text_key
from graphrt.tasks.options import Options
from graphrt.tasks.tagging.tags import OUTSIDE, Entity, entities_in, has_prefix

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_WORDS, _TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels", "ner")
_SPANS, _LABEL = ("spans", "entities", "labels", "label", "annotations"), ("label", "type", "entity", "tag")
_LOOKED_AT = 500


def has_entities(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in _CONLL:
        return not path.is_dir()
    with suppress(GraphrtError):
        if path.suffix.lower() in _JSON_LINES:
            return any(_is_tagged(item) for _, item in itertools.islice(objects_in(path), _LOOKED_AT))
        lasts = {line.split()[-1] for line in itertools.islice(lines_of(path), _LOOKED_AT) if len(line.split()) > 1}
        return OUTSIDE in lasts and any(map(has_prefix, lasts))
    return False


def read_examples(path: Path, classes: Sequence[str], options: Options) -> Iterator[Example]:
    """`classes` are the model's, which name tags that are numbers."""
    if path.is_dir():
        raise GraphrtError(f"{path} is a folder, but tagging takes a CoNLL or JSON Lines file.")
    tags = _Tags(classes)
    if path.suffix.lower() in _JSON_LINES:
        yield from (_from_object(where, item, tags, options) for where, item in objects_in(path))
    else:
        yield from _from_columns(path, tags, options)
    tags.check()


def words_in(item: dict[str, Any], where: str) -> tuple[str, ...] | None:
    if (words := _first(item, _WORDS)) is None or any(isinstance(word, dict) for word in words):
        return None
    if not all(isinstance(word, str) for word in words):
        raise GraphrtError(f"{where}: the tokens must be texts, but are {words!r:.60}.")
    return tuple(words)


class _Tags:
    """Turns words with tags into an example, and notices tags that do not go together."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes if any(map(has_prefix, classes)) else ()
        self._firsts: dict[str, str] = {}

    def example(self, words: Sequence[str], tags: Sequence[Any], places: Sequence[str]) -> Example:
        named = [self._named(tag, where) for tag, where in zip(tags, places, strict=True)]
        starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
        entities = tuple(Entity(starts[first], starts[last] - 1, label) for first, last, label in entities_in(named))
        return Example(tuple(words), entities, places[0], text_key(" ".join(words)))

    def check(self) -> None:
        prefixed = next(filter(has_prefix, self._firsts), None)
        bare = next((tag for tag in self._firsts if tag != OUTSIDE and not has_prefix(tag)), None)
        if bare is not None and (prefixed or OUTSIDE not in self._firsts):
            other = f"others have a prefix, as {prefixed!r} has" if prefixed else f"no word has the tag {OUTSIDE}"
            raise GraphrtError(
                f"{self._firsts[bare]} has the tag {bare!r}, but {other}. Tags are {OUTSIDE}, and B-NAME and I-NAME "
                "for an entity's first and further words. If they are in another column, give it with --target."
            )

    def _named(self, tag: Any, where: str) -> str:
        if type(tag) is int and 0 <= tag < len(self._classes):
            tag = self._classes[tag]
        if not isinstance(tag, str) or not tag.strip():
            raise GraphrtError(f"{where} has the tag {tag!r:.40}, which has no name. Write tags such as O and B-PER.")
        self._firsts.setdefault(tag := unicodedata.normalize("NFC", tag.strip()), where)
        return tag


def _from_columns(path: Path, tags: _Tags, options: Options) -> Iterator[Example]:
    """A line has a word first, or after its number, and its tag last. An empty line ends a sentence."""
    width = first = 0
    for sentence in _sentences(path):
        if not width:
            width = len(sentence[0][1])
            first = int(width > 2 and all(cells[0] == str(at) for at, (_, cells) in enumerate(sentence, 1)))
            column = _column(options.target, first, width, sentence[0][0])
            if width > 2:
                options.report(f"Reading words from column {first + 1} of {path}, and tags from column {column + 1}.")
        for where, cells in sentence:
            if len(cells) != width:
                raise GraphrtError(f"{where} has {len(cells)} columns, but the first word's line has {width}.")
        places, rows = zip(*sentence, strict=True)
        yield tags.example([cells[first] for cells in rows], [cells[column] for cells in rows], places)


def _column(asked: str | None, first: int, width: int, where: str) -> int:
    if width < 2:
        raise GraphrtError(f"{where} has one column. Write a word and its tag on each line, with a space or a tab.")
    if asked is not None and not (asked.isdecimal() and first + 1 < int(asked) <= width):
        raise GraphrtError(f"--target is {asked!r}, but must be the number of a column, from {first + 2} to {width}.")
    return int(asked or width) - 1


def _sentences(path: Path) -> Iterator[list[tuple[str, list[str]]]]:
    sentence: list[tuple[str, list[str]]] = []
    for number, line in enumerate(itertools.chain(lines_of(path), [""]), 1):
        line = line.strip("\r\n\t ")
        cells = [cell for cell in map(str.strip, line.split("\t" if "\t" in line else " ")) if cell]
        is_tagged = bool(cells) and (cells[-1] == OUTSIDE or has_prefix(cells[-1]))
        is_header = number == 1 and not is_tagged and line.lower().startswith(("word", "token"))
        if cells and cells[0] != "-DOCSTART-":
            if sentence or not (is_header or (line.startswith("#") and not is_tagged)):
                sentence.append((f"{path}, line {number}", cells))
        elif sentence:
            yield sentence
            sentence = []


def _is_tagged(item: dict[str, Any]) -> bool:
    if _first(item, _WORDS) is not None and _first(item, _TAGS) is not None:
        return True
    return any(isinstance(span, list | dict) for span in _first(item, _SPANS) or ())


def _from_object(where: str, item: dict[str, Any], tags: _Tags, options: Options) -> Example:
    asked = options.target and (options.target,)
    text = item.get(options.text_column[0] if options.text_column else "text")
    if (words := words_in(item, where)) and (listed := _first(item, asked or _TAGS)) is not None:
        if len(words) != len(listed):
            raise GraphrtError(f"{where} has {len(words)} tokens, but {len(listed)} tags.")
        return tags.example(words, listed, [where] * len(words))
    if not isinstance(text, str) or (spans := _first(item, asked or _SPANS)) is None:
        raise GraphrtError(
            f'{where} needs "tokens" and "tags", or "text" and a list of "spans", but has {", ".join(map(repr, item))}.'
        )
    entities = sorted({_entity(span, text, where) for span in spans})
    for one, other in itertools.pairwise(entities):
        if other.start < one.end:
            shown = " and ".join(repr(text[each.start : each.end]) for each in (one, other))
            raise GraphrtError(f"{where}: the spans {shown:.200} overlap, but a token can have only one tag.")
    return Example(text, tuple(entities), where)


def _entity(span: Any, text: str, where: str) -> Entity:
    parts: list[Any]
    if isinstance(span, dict):
        label = next((span[key] for key in _LABEL if key in span), None)
        parts = [span.get("start", span.get("start_offset")), span.get("end", span.get("end_offset")), label]
    else:
        parts = span if isinstance(span, list) and len(span) == 3 else [None] * 3
    start, end, label = parts
    is_whole = type(start) is type(end) is int and isinstance(label, str) and label.strip()
    if not (is_whole and 0 <= start < end <= len(text) and (covered := text[start:end]).strip()):
        raise GraphrtError(
            f"{where} has the span {span!r:.100}. It needs a label, and a start and an end within the text's "
            f"{len(text):,} characters."
        )
    if isinstance(span, dict) and isinstance(stated := span.get("text"), str) and stated.strip() != covered.strip():
        raise GraphrtError(f"{where}: the span of {stated!r:.60} covers {covered!r:.60}. Count in characters, from 0.")
    start += len(covered) - len(covered.lstrip())
    return Entity(start, start + len(covered.strip()), unicodedata.normalize("NFC", label.strip()))


def _first(item: dict[str, Any], keys: Sequence[str]) -> list[Any] | None:
    return next((item[key] for key in keys if isinstance(item.get(key), list)), None)
