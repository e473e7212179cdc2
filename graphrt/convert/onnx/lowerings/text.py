"""Strings and pictures. TfIdfVectorizer, which takes integers too, is with the indexing ops."""

from typing import Literal

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.errors import GraphrtError


@lowers("StringConcat")
def string_concat(node: Node, x: str, y: str) -> str:
    return node.b.op("string_concat", x, y)


@lowers("StringSplit")
def string_split(node: Node, x: str, *, delimiter: str = "", maxsplit: int = -1) -> tuple[str, ...]:
    return node.b.ops("string_split", x, delimiter=delimiter, most=maxsplit, outputs=2)


@lowers("RegexFullMatch")
def regex_full_match(node: Node, x: str, *, pattern: str) -> str:
    return node.b.op("full_match", x, pattern=pattern)


@lowers("StringNormalizer")
def string_normalizer(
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


@lowers("com.microsoft.Tokenizer")
def tokenizer(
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


@lowers("com.microsoft.MurmurHash3")
def murmur_hash(node: Node, x: str, *, seed: int = 0, positive: int = 1) -> str:
    return node.b.op("murmur_hash", x, seed=seed, dtype="uint32" if positive == 1 else "int32")


@lowers("ImageDecoder")
def image_decoder(node: Node, data: str, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> str:
    return node.b.op("decode_image", data, channels="grey" if pixel_format == "Grayscale" else pixel_format.lower())
