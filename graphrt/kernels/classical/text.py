"""Ops on strings, which run on the host. Patterns are RE2's, so matching takes linear time whatever a model holds."""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import Tensor
from graphrt.ir.facts import Fact, broadcast, inserted, with_dim
from graphrt.ir.lanes import apart
from graphrt.ir.strings import STRING, strings
from graphrt.kernels.base import Host
from graphrt.kernels.table import op

_START, _END = "\x02", "\x03"  # ASCII's marks around a text.
_WORD = 0xFFFFFFFF


def _texts(x: np.ndarray) -> list[str]:
    if x.dtype != STRING:
        raise GraphrtError(f"It takes strings, not {x.dtype}.")
    return x.ravel().tolist()


def _padded(rows: Sequence[list[str]], shape: tuple[int, ...], filler: str) -> np.ndarray:
    """The rows of words, along a new last axis."""
    table = np.full((len(rows), max(map(len, rows), default=0)), filler, STRING)
    for row, words in zip(table, rows, strict=True):
        row[: len(words)] = words
    return table.reshape(*shape, table.shape[1])


@functools.lru_cache(256)
def _compiled(pattern: str, longest: bool = False) -> Any:
    """The pattern, for UTF-8 bytes."""
    re2 = require("re2", extra="convert")
    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest, True, False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise GraphrtError(f"The pattern {pattern!r} is not one that RE2 takes: {error}.") from error


@op(types=lambda x, y: Fact("string", broadcast(x.shape, y.shape)))
def string_concat(x: Host, y: Host) -> np.ndarray:
    x, y = np.broadcast_arrays(x, y)
    return strings(list(map(str.__add__, _texts(x), _texts(y))), x.shape)


def _tokenize_type(x: Fact) -> Fact:
    return Fact("string", inserted(x.shape, -1, None))


@op(types=lambda x: (_tokenize_type(x), Fact("int64", x.shape)))
def string_split(x: Host, *, delimiter: str = "", most: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """The parts of each string, padded with empty ones, and their number. By default, runs of spaces divide."""
    rows = [text.split(delimiter, most) if text and delimiter else _words(text, most) for text in _texts(x)]
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)


def _words(text: str, most: int) -> list[str]:
    parts = text.strip(" ").split(" ")
    starts = [index for index, part in enumerate(parts) if part]
    if 0 <= most < len(starts):
        return [*(parts[index] for index in starts[:most]), " ".join(parts[starts[most] :])]
    return [parts[index] for index in starts]


@op(types=lambda x: Fact("bool", x.shape), batch=lambda x: apart(x))
def full_match(x: Host, *, pattern: str) -> np.ndarray:
    """Whether the whole of each string matches."""
    matches = _compiled(pattern).fullmatch
    return np.array([bool(matches(text.encode())) for text in _texts(x)], bool).reshape(x.shape)


def _normalized_type(x: Fact, *, stop_words: tuple[str, ...]) -> Fact:
    """One string is always left."""
    count = x.dim(-1)
    is_known = type(count) is int and (count <= 1 or not stop_words)
    return Fact("string", with_dim(x.shape, -1, max(count, 1) if is_known else None))


@op(types=_normalized_type)
def normalize_strings(
    x: Host,
    *,
    case: Literal["same", "lower", "upper"] = "same",
    stop_words: tuple[str, ...] = (),
    case_sensitive: bool = False,
    locale: str = "",
) -> np.ndarray:
    """One row of strings without the stop words, in another case. If none is left, there is one empty string.

    Letters change case as Unicode has it. `locale` only tells another runtime where to find those rules.
    """
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise GraphrtError("It takes one row of strings, shaped [count] or [1, count].")
    texts = _texts(x)
    if stop_words:
        compared = "same" if case_sensitive else "lower"
        stops = {_in_case(word, compared) for word in stop_words}
        texts = [text for text in texts if _in_case(text, compared) not in stops]
    return strings([_in_case(text, case) for text in texts] or [""], (*x.shape[:-1], -1))


def _in_case(text: str, case: str) -> str:
    """Letter by letter, as the C library does it: no letter becomes two, and none depends on its neighbours."""
    if case == "same":
        return text
    if text.isascii():
        return text.lower() if case == "lower" else text.upper()
    return "".join(map(_lower if case == "lower" else _upper, text))


def _lower(letter: str) -> str:
    return letter.lower()[0]


def _upper(letter: str) -> str:
    return next(other for other in (letter.upper(), letter.title(), letter) if len(other) == 1)


@op(types=_tokenize_type)
def tokenize(
    x: Host,
    *,
    pattern: str = "",
    separators: tuple[str, ...] = (),
    shortest: int = 1,
    pad: str = "",
    mark: bool = False,
) -> np.ndarray:
    """The longest matches of `pattern`, or else what lies between `separators`, or else each character.

    Tokens of fewer than `shortest` characters are dropped. With `mark`, each row is enclosed in U+0002 and U+0003.
    """
    if pattern:
        rows = [list(_matches(_compiled(pattern, True), text.encode(), max(shortest, 1))) for text in _texts(x)]
    else:
        rows = [[text] if separators else list(text) for text in _texts(x)]
        for separator in (_compiled(separator, True) for separator in separators):
            rows = [
                [p for text in row for p in _between(separator, text.encode()) if len(p) >= shortest] for row in rows
            ]
    return _padded([[_START, *row, _END] for row in rows] if mark and any(rows) else rows, x.shape, pad)


def _after_character(data: bytes, position: int) -> int:
    return next((i for i in range(position + 1, len(data)) if data[i] >> 6 != 2), max(len(data), position + 1))


def _matches(pattern: Any, data: bytes, shortest: int) -> Iterator[str]:
    """After a match that is too short, the search goes on from that match's second character."""
    position = 0
    while position < len(data):
        matches, position = pattern.finditer(data, position), len(data)
        for start, end in (match.span() for match in matches):
            if len(token := data[start:end].decode()) < shortest:
                position = _after_character(data, start)
                break
            yield token


def _between(separator: Any, data: bytes) -> Iterator[str]:
    """An empty match takes the next character with it."""
    position = 0
    while position <= len(data) and (match := separator.search(data, position)):
        start, end = match.span()
        yield data[position:start].decode()
        position = end if end > start else _after_character(data, start)
    yield data[position:].decode()


def _validate_terms(*, words: Tensor, lengths: Tensor, columns: Tensor, width: int, max_skip: int) -> None:
    if (words.dtype, lengths.dtype, columns.dtype) != ("string", "int64", "int64") or len(lengths.shape) != 1:
        raise GraphrtError("Its words are strings, and its lengths and columns are vectors of int64.")
    sizes = lengths.array.tolist()
    if columns.shape != lengths.shape or min(sizes, default=1) < 1 or words.shape != (sum(sizes),):
        raise GraphrtError("Each term needs a column, and a length that its words fit.")
    if max_skip < 0 or not 0 <= columns.array.min(initial=0) <= columns.array.max(initial=0) < width:
        raise GraphrtError(f"A column is out of range for a width of {width}, or max_skip is negative.")


@functools.lru_cache(16)
def _terms(words: Tensor, lengths: Tensor, columns: Tensor) -> dict[int, dict[tuple[str, ...], int]]:
    """Length -> term -> column."""
    terms: dict[int, dict[tuple[str, ...], int]] = {}
    remaining = iter(words.array.tolist())
    for length, column in zip(lengths.array.tolist(), columns.array.tolist(), strict=True):
        terms.setdefault(length, {})[tuple(itertools.islice(remaining, length))] = column
    return terms


@op(
    validate=_validate_terms,
    types=lambda tokens, *, width: Fact("float32", with_dim(tokens.shape, -1, width)),
    batch=lambda tokens: apart(tokens, [-1]),
)
def count_terms(
    tokens: Host, *, words: Tensor, lengths: Tensor, columns: Tensor, width: int, max_skip: int = 0
) -> np.ndarray:
    """`count_ngrams` for strings. Each term is the next `lengths[i]` of `words`, and is counted in `columns[i]`."""
    _texts(tokens[..., :0])
    rows, size = tokens.reshape(math.prod(tokens.shape[:-1]), tokens.shape[-1]).tolist(), tokens.shape[-1]
    counts = np.zeros((len(rows), width), np.float32)
    for length, terms in _terms(words, lengths, columns).items():
        for stride in range(1, min(max_skip + 1, (size - 1) // (length - 1)) + 1) if length > 1 else [1]:
            for row, total in zip(rows, counts, strict=True):
                found = map(terms.get, zip(*(row[i * stride :] for i in range(length)), strict=False))
                np.add.at(total, [column for column in found if column is not None], np.float32(1))
    return counts.reshape(*tokens.shape[:-1], width)


@op(types=lambda x, *, dtype: Fact(dtype, x.shape), batch=lambda x: apart(x))
def murmur_hash(x: Host, *, seed: int = 0, dtype: Literal["int32", "uint32"] = "uint32") -> np.ndarray:
    """The 32-bit MurmurHash3 of each string's UTF-8, or of each number's bytes."""
    keys = [item.encode() if x.dtype == STRING else item.tobytes() for item in x.flat]
    return np.array([_murmur(key, seed & _WORD) for key in keys], np.uint32).view(dtype).reshape(x.shape)


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD


def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD


def _murmur(key: bytes, state: int) -> int:
    whole = len(key) // 4
    for word in struct.unpack_from(f"<{whole}I", key):
        state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64) & _WORD
    state ^= _scrambled(int.from_bytes(key[4 * whole :], "little")) ^ len(key) & _WORD
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    return state
