"""Strings and pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.convert.onnx.writer.graph import MICROSOFT, Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.ir import Tensor, TensorType


@writes("string_concat")
def string_concat(g: Graph, x: Value, y: Value) -> Value:
    return g.node("StringConcat", x, y)


@writes("string_split")
def string_split(g: Graph, x: Value, *, delimiter: str, most: int) -> Sequence[Value]:
    return g.nodes("StringSplit", x, delimiter=delimiter or None, maxsplit=None if most < 0 else most, outputs=2)


@writes("full_match")
def full_match(g: Graph, x: Value, *, pattern: str) -> Value:
    return g.node("RegexFullMatch", x, pattern=pattern)


@writes("normalize_strings")
def normalize_strings(
    g: Graph, x: Value, *, case: str, stop_words: tuple[str, ...], case_sensitive: bool, locale: str
) -> Value:
    attrs = {"case_change_action": "NONE" if case == "same" else case.upper(), "is_case_sensitive": int(case_sensitive)}
    attrs |= {name: value for name, value in (("stopwords", stop_words), ("locale", locale)) if value}
    return g.add("StringNormalizer", [x], [TensorType(x.type.shape and (*x.shape[:-1], None), "string")], attrs)[0]


@writes("tokenize")
def tokenize(
    g: Graph, x: Value, *, pattern: str, separators: tuple[str, ...], shortest: int, pad: str, mark: bool
) -> Value:
    if pattern or separators:  # Alone, "." and "" stand for each character.
        how: dict[str, Any] = {"tokenexp": "(.)" if pattern == "." else pattern} if pattern else {}
        attrs = {"mincharnum": max(shortest, 1), **(how or {"separators": [item or "()" for item in separators]})}
    else:
        attrs = {"mincharnum": 1, "tokenexp": "."}
    type_ = TensorType(x.type.shape and (*x.shape, None), "string")
    return g.add("Tokenizer", [x], [type_], {"pad_value": pad, "mark": int(mark), **attrs}, MICROSOFT)[0]


@writes("count_terms")
def count_terms(
    g: Graph, tokens: Value, *, words: Tensor, lengths: Tensor, columns: Tensor, width: int, max_skip: int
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


@writes("murmur_hash")
def murmur_hash(g: Graph, x: Value, *, seed: int, dtype: str) -> Value:
    attrs = {"seed": seed, "positive": int(dtype == "uint32")}
    return g.add("MurmurHash3", [x], [TensorType(x.type.shape, dtype)], attrs, MICROSOFT)[0]


@writes("decode_image")
def decode_image(g: Graph, data: Value, *, channels: str) -> Value:
    return g.node("ImageDecoder", data, pixel_format="Grayscale" if channels == "grey" else channels.upper())
