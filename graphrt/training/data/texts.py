"""Texts as a model's inputs. They are tokenised once, kept on disk, and padded to a few lengths."""

import array
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import Input
from graphrt.training.dataset import Dataset
from graphrt.training.spool import Spool

_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}  # By a word in the name.
_LONGEST = 512  # Tokens, where nothing says how many the model takes.
_MOST_LENGTHS = 4
_WORTH_COMPILING = 10_000  # Tokens of padding in an epoch.


class Encoder:
    """A tokenizer, fitted to a model's inputs."""

    def __init__(self, path: Path, inputs: Mapping[str, Input], max_length: int | None) -> None:
        tokenizers = require("tokenizers", extra="text")
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise GraphrtError(f"Cannot read {path} as a tokenizer.json of Hugging Face's: {error}.") from error
        self.inputs = inputs
        name, type_ = self.inputs["ids"]
        self.fixed = length if isinstance(length := (type_.shape or (None, None))[1], int) else None
        if self.fixed and (max_length or 0) > self.fixed:
            raise GraphrtError(f"Input {name!r} is {type_}, so --max-length cannot be over {self.fixed}.")
        self.longest = max_length or self.fixed or (self.tokenizer.truncation or {}).get("max_length", _LONGEST)
        if self.longest <= self.tokenizer.num_special_tokens_to_add(True):
            raise GraphrtError(f"A length of {self.longest} tokens leaves no room for a text. Raise --max-length.")
        named = (self.tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>"))
        self.pad = (self.tokenizer.padding or {}).get("pad_id", next((id_ for id_ in named if id_ is not None), 0))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.longest)

    @property
    def mask(self) -> tuple[str, int]:
        """The input that shows the padding, and its value there."""
        return (self.inputs["mask"].name, 0) if "mask" in self.inputs else (self.inputs["ids"].name, self.pad)

    def padded(self, tokens: Sequence[np.ndarray], length: int) -> dict[str, np.ndarray]:
        """The inputs for texts that each have a row of ids and a row of types."""
        arrays = {role: np.zeros((len(tokens), length), np.int64) for role in ("ids", "types", "mask", "positions")}
        arrays["ids"] += self.pad
        arrays["positions"] += np.arange(length)
        for row, (ids, types) in enumerate(tokens):
            arrays["ids"][row, : len(ids)], arrays["types"][row, : len(ids)] = ids, types
            arrays["mask"][row, : len(ids)] = 1
        return {name: arrays[role].astype(type_.dtype or "int64") for role, (name, type_) in self.inputs.items()}


def read_texts(examples: Iterable[Sequence[str]], encoder: Encoder, apart: bool) -> Dataset:
    """Two texts make one sequence, unless `apart`. Then a batch holds all its first texts, and then the second ones.

    The targets are a number for each text, which is the same for equal texts.
    """
    spool, hasher, lengths, numbers, cut = Spool(), xxhash.xxh3_64(), array.array("i"), array.array("i"), 0
    remaining, sides = iter(examples), 2 if apart else 1
    while chunk := list(itertools.islice(remaining, 256)):
        texts = [text for pair in chunk for text in pair] if apart else [tuple(t) if t[1:] else t[0] for t in chunk]
        encodings = encoder.tokenizer.encode_batch(texts)
        cut += sum(bool(each.overflowing) for each in encodings)
        tokens = [np.array([each.ids, each.type_ids], np.int32) for each in encodings]
        for start in range(0, len(tokens), sides):
            spool.append(example := tokens[start : start + sides])
            lengths.append(max(each.shape[1] for each in example))
            numbers.extend(xxhash.xxh3_64_intdigest(each.tobytes()) % 2**31 for each in example)
    if cut:
        warnings.warn(f"{cut:,} texts are cut to {encoder.longest} tokens. --max-length sets that.", stacklevel=2)
    hasher.update(numbers.tobytes())
    exact = np.array(lengths)
    padded = np.full(len(exact), encoder.fixed) if encoder.fixed else bucketed(exact, encoder.longest)

    def read(rows: np.ndarray, _: Any) -> dict[str, Any]:
        by_side = zip(*(spool[row] for row in rows), strict=True)
        return encoder.padded([each for side in by_side for each in side], padded[rows].max())

    return Dataset(read, np.array(numbers).reshape(-1, sides), np.arange(len(exact)), hasher.hexdigest(), padded)


def bucketed(lengths: np.ndarray, longest: int) -> np.ndarray:
    """What to pad each text to. Each length is compiled, so a further one must save a good deal of the work."""
    rounded = np.clip(-(-lengths // 8) * 8, 1, longest)
    sizes, counts = np.unique(rounded, return_counts=True)

    def tokens(chosen: list[int]) -> int:
        return int(counts @ np.take(sorted(chosen), np.searchsorted(sorted(chosen), sizes)))

    chosen = sizes[-1:].tolist()
    while len(chosen) < min(_MOST_LENGTHS, len(sizes)):
        more = min(([*chosen, size] for size in sizes.tolist()), key=tokens)
        if tokens(chosen) - tokens(more) < max(0.15 * tokens(chosen), _WORTH_COMPILING):
            break
        chosen = more
    return np.take(np.array(sorted(chosen), np.int32), np.searchsorted(sorted(chosen), rounded))


def inputs_by_role(inputs: Sequence[Input]) -> dict[str, Input]:
    roles: dict[str, Input] = {}
    for item in inputs:
        role = next((role for word, role in _ROLES.items() if word in item.name.lower()), "ids")
        integers = (item.type.dtype or "int").startswith(("int", "uint"))
        if role in roles or len(item.type.shape or "NT") != 2 or (role == "ids" and not integers):
            raise GraphrtError(
                f"The model's input {item.name!r} ({item.type}) is neither a picture nor the ids, mask, types or "
                "positions of tokens. Give this model's data as arrays in an .npz file."
            )
        roles[role] = item
    if "ids" not in roles:
        raise GraphrtError("The model has no input for the ids of tokens. Give its data as arrays in an .npz file.")
    return roles
