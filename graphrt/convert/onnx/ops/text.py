"""Strings, n-grams and pictures."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.registry import MICROSOFT
from graphrt.errors import GraphrtError
from graphrt.ir import Tensor, TensorType
from graphrt.kernels.base import Ints


@lowers("TfIdfVectorizer")
def read_tf_idf(
    node: Node,
    tokens: str,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> str:
    b, counts = node.b, []
    if pool_strings:
        terms: Any = _terms(pool_strings, ngram_counts, ngram_indexes, range(min_gram_length, max_gram_length + 1))
        y = b.op("count_terms", tokens, width=max(ngram_indexes) + 1, max_skip=max_skip_count, **terms)
        return _weighted(node, y, mode, weights, ngram_indexes)
    for length, part in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        found = b.op("count_ngrams", tokens, part.reshape(-1, length), max_skip=max_skip_count)
        counts.append(b.op("affine", found, scale=int(min_gram_length <= length <= max_gram_length)))
    if sorted(ngram_indexes) != list(range(len(ngram_indexes))):
        raise GraphrtError("ngram_indexes with gaps or repeats is not supported.")
    y = b.op("gather", b.op("concat", *counts, axis=-1), np.argsort(ngram_indexes), axis=-1)
    return _weighted(node, y, mode, weights, ngram_indexes)


def _terms(pool: tuple[str, ...], starts: Ints, columns: Ints, wanted: range) -> dict[str, np.ndarray]:
    """The n-grams of the `wanted` lengths. `starts` says where those of each length begin in the pool."""
    sizes, each = np.diff([*starts, len(pool)]), np.arange(1, len(starts) + 1)
    if starts[:1] != (0,) or (sizes < 0).any() or (sizes % each).any() or (sizes // each).sum() != len(columns):
        raise GraphrtError("Its ngram_counts and ngram_indexes do not fit its pool_strings.")
    lengths = np.repeat(each, sizes // each)
    kept = (lengths >= wanted.start) & (lengths < wanted.stop)
    words = np.array(pool, object)[np.repeat(kept, lengths)]
    return {"words": words, "lengths": lengths[kept], "columns": np.array(columns, np.int64)[kept]}


def _weighted(node: Node, counts: str, mode: str, weights: tuple[float, ...], columns: Ints) -> str:
    """Each n-gram has a weight and a column."""
    y = node.b.op("sign", counts) if mode == "IDF" else counts
    if not weights or mode == "TF":
        return y
    if len(weights) != len(columns) or len(set(columns)) != len(columns) or max(columns) >= 1 << 24:
        raise GraphrtError("Its weights need one each of ngram_indexes, which differ and are below 16,777,216.")
    factors = np.zeros(max(columns) + 1, np.float32)
    factors[list(columns)] = weights
    return node.b.op("mul", y, factors)


@writes("count_ngrams")
def write_count_ngrams(g: Writer, tokens: Value, ngrams: Value, *, max_skip: int) -> Value:
    pool, (count, length) = ngrams.known("the table of n-grams"), ngrams.fixed() or (0, 0)
    if not count:
        return g.constant(0, "float32").expand(tokens.dims(0, -1), [0])
    return g.node(
        "TfIdfVectorizer",
        tokens,
        mode="TF",
        min_gram_length=length,
        max_gram_length=length,
        max_skip_count=max_skip,
        ngram_counts=[0] * length,
        ngram_indexes=list(range(count)),
        pool_int64s=pool,
    )


@writes("count_terms")
def write_count_terms(
    g: Writer, tokens: Value, *, words: Tensor, lengths: Tensor, columns: Tensor, width: int, max_skip: int
) -> Value:
    sizes, places = lengths.array, columns.array
    if not sizes.size:
        return g.constant(0, "float32").expand(tokens.dims(0, -1), [width])
    sizes_of_words = np.repeat(sizes, sizes)
    counts = g.node(
        "TfIdfVectorizer",
        tokens,
        mode="TF",
        min_gram_length=int(sizes.min()),
        max_gram_length=int(sizes.max()),
        max_skip_count=max_skip,
        ngram_counts=np.cumsum(np.bincount(sizes_of_words))[:-1].tolist(),
        ngram_indexes=places[np.argsort(sizes, kind="stable")].tolist(),
        pool_strings=words.array[np.argsort(sizes_of_words, kind="stable")].tolist(),
    )
    unused = width - 1 - int(places.max())
    return g.op("pad", counts, [0, unused], None, [-1]) if unused else counts


@lowers("StringConcat")
def read_string_concat(node: Node, x: str, y: str) -> str:
    return node.b.op("string_concat", x, y)


@writes("string_concat")
def write_string_concat(g: Writer, x: Value, y: Value) -> Value:
    return g.node("StringConcat", x, y)


@lowers("StringSplit")
def read_string_split(node: Node, x: str, *, delimiter: str = "", maxsplit: int = -1) -> tuple[str, ...]:
    return node.b.ops("string_split", x, delimiter=delimiter, most=maxsplit, outputs=2)


@writes("string_split")
def write_string_split(g: Writer, x: Value, *, delimiter: str, most: int) -> Sequence[Value]:
    return g.nodes("StringSplit", x, delimiter=delimiter or None, maxsplit=None if most < 0 else most, outputs=2)


@lowers("RegexFullMatch")
def read_regex_full_match(node: Node, x: str, *, pattern: str) -> str:
    return node.b.op("full_match", x, pattern=pattern)


@writes("full_match")
def write_full_match(g: Writer, x: Value, *, pattern: str) -> Value:
    return g.node("RegexFullMatch", x, pattern=pattern)


@lowers("StringNormalizer")
def read_string_normalizer(
    node: Node,
    x: str,
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> str:
    if locale in ("C", "POSIX") or locale[:3].rstrip("_-").lower() in ("tr", "az"):
        raise GraphrtError(f"locale={locale!r} is not supported: its letters do not change case as Unicode's do.")
    case = "same" if case_change_action == "NONE" else case_change_action.lower()
    return node.b.op(
        "normalize_strings", x, case=case, stop_words=stopwords, case_sensitive=bool(is_case_sensitive), locale=locale
    )


@writes("normalize_strings")
def write_normalize_strings(
    g: Writer, x: Value, *, case: str, stop_words: tuple[str, ...], case_sensitive: bool, locale: str
) -> Value:
    attrs = {"case_change_action": "NONE" if case == "same" else case.upper(), "is_case_sensitive": int(case_sensitive)}
    attrs |= {name: value for name, value in (("stopwords", stop_words), ("locale", locale)) if value}
    return g.add("StringNormalizer", [x], [TensorType(x.type.shape and (*x.shape[:-1], None), "string")], attrs)[0]


@lowers("com.microsoft.Tokenizer")
def read_tokenizer(
    node: Node,
    x: str,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> str:
    if not (separators or tokenexp) or mincharnum < 1:
        raise GraphrtError("It needs separators or a tokenexp, and a mincharnum of at least 1.")
    by_character = separators == ("",) if separators else tokenexp == "."
    if by_character and mincharnum > 1:
        raise GraphrtError(f"With mincharnum={mincharnum}, no single character is a token.")
    how = {} if by_character else {"separators": separators} if separators else {"pattern": tokenexp}
    return node.b.op("tokenize", x, shortest=mincharnum, pad=pad_value, mark=bool(mark), **how)


@writes("tokenize")
def write_tokenize(
    g: Writer, x: Value, *, pattern: str, separators: tuple[str, ...], shortest: int, pad: str, mark: bool
) -> Value:
    if pattern or separators:  # Alone, "." and "" stand for each character.
        how: dict[str, Any] = {"tokenexp": "(.)" if pattern == "." else pattern} if pattern else {}
        attrs = {"mincharnum": max(shortest, 1), **(how or {"separators": [item or "()" for item in separators]})}
    else:
        attrs = {"mincharnum": 1, "tokenexp": "."}
    type_ = TensorType(x.type.shape and (*x.shape, None), "string")
    return g.add("Tokenizer", [x], [type_], {"pad_value": pad, "mark": int(mark), **attrs}, MICROSOFT)[0]


@lowers("com.microsoft.MurmurHash3")
def read_murmur_hash(node: Node, x: str, *, seed: int = 0, positive: int = 1) -> str:
    return node.b.op("murmur_hash", x, seed=seed, dtype="uint32" if positive == 1 else "int32")


@writes("murmur_hash")
def write_murmur_hash(g: Writer, x: Value, *, seed: int, dtype: str) -> Value:
    attrs = {"seed": seed, "positive": int(dtype == "uint32")}
    return g.add("MurmurHash3", [x], [TensorType(x.type.shape, dtype)], attrs, MICROSOFT)[0]


@lowers("ImageDecoder")
def read_image_decoder(node: Node, data: str, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> str:
    return node.b.op("decode_image", data, channels="grey" if pixel_format == "Grayscale" else pixel_format.lower())


@writes("decode_image")
def write_decode_image(g: Writer, data: Value, *, channels: str) -> Value:
    return g.node("ImageDecoder", data, pixel_format="Grayscale" if channels == "grey" else channels.upper())
