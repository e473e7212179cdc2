"""Texts as a model's inputs. For training they are tokenised once, kept on disk, and padded to a few lengths."""

import array
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import Input
from graphrt.model import Model
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.ecosystems import files, hugging_face
from graphrt.tasks.examples import Examples
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import MOST_TOKENS, USUAL_LENGTH, Text
from graphrt.tasks.source import Source
from graphrt.training.spool import Spool

_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}  # By a word in the name.
_MOST_LENGTHS = 4
_WORTH_COMPILING = 10_000  # Tokens of padding in an epoch.


def text_for(source: Source, options: Options) -> Text:
    """The flags come first, and then the model's recipe."""
    text = source.recipe.text or Text()
    if options.tokenizer:
        config = {}
        with suppress(GraphrtError):  # Many programs have a config.json.
            config = files.read_config(files.beside(source.path, "config.json"))
        parts = [part["text"] for _, part in hugging_face.read_tokenizer(options.tokenizer, config)]
        text = replace(text, **{"pad_id": None} | parts[0] | parts[1])
        text = replace(text, max_length=(source.recipe.text or text).max_length or text.max_length)
    elif source.found.refusal and "sentence_embedding" not in (item.name for item in source.model.program.outputs):
        raise GraphrtError(
            f"{source.found.refusal} To go on without it, give --tokenizer."
        )  # That output has all steps.
    if not text.tokenizer:
        raise GraphrtError("The model takes tokens, and there is no tokenizer.json beside it. Give --tokenizer.")
    return replace(text, max_length=options.max_length or text.max_length, pooling=options.pooling or text.pooling)


def tokenizer_of(text: Text) -> Any:
    """A new one, which the caller may set up."""
    tokenizers = require("tokenizers", extra="text")
    with tokenizing("The tokenizer is not a tokenizer.json of Hugging Face's"):
        return tokenizers.Tokenizer.from_str(text.tokenizer)


@contextmanager
def tokenizing(problem: str) -> Iterator[None]:
    """The library raises plain Exceptions. When it panics over a damaged file, it raises not even that."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise GraphrtError(f"{problem}: {error}.") from error


class Encoder:
    """A recipe's `text`, fitted to a model's inputs. An item is a text, or a pair that makes one sequence."""

    def __init__(self, model: Model, text: Text) -> None:
        self.text, self.inputs = text, inputs_by_role(model.program.inputs)
        self.fixed = length if isinstance(length := (self.inputs["ids"].type.shape or (0, None))[1], int) else None
        if (self.fixed or 0) > MOST_TOKENS:
            raise GraphrtError(f"The model takes texts of {self.fixed:,} tokens, and the limit is {MOST_TOKENS:,}.")
        self.tokenizer, self.longest, self.pad = _set_up(text, self.fixed)
        self._compiles = model.executor == "compiled"

    @property
    def mask(self) -> tuple[str, int]:
        """The input that shows the padding, and its value there."""
        return (self.inputs["mask"].name, 0) if "mask" in self.inputs else (self.inputs["ids"].name, self.pad)

    def encoded(self, items: Sequence[Any]) -> list[Any]:
        """The tokenizer's encodings."""
        texts = list(map(self._spelled, items))
        with tokenizing("The text cannot be tokenised"):
            if len(texts) == 1:
                return [self.tokenizer.encode(*([texts[0]] if isinstance(texts[0], str) else texts[0]))]
            return self.tokenizer.encode_batch(texts)

    def place(self, count: int, length: int) -> slice:
        """Where `count` tokens lie in a row of `length`."""
        return slice(length - count, length) if self.text.pad_left else slice(count)

    def padded(self, tokens: Sequence[Any], length: int) -> dict[str, np.ndarray]:
        """The inputs for texts that each have a row of ids and a row of types."""
        arrays = {role: np.zeros((len(tokens), length), np.int64) for role in ("ids", "types", "mask", "positions")}
        arrays["ids"] += self.pad
        for row, (ids, types) in enumerate(tokens):
            place = self.place(len(ids), length)
            arrays["ids"][row, place], arrays["types"][row, place], arrays["mask"][row, place] = ids, types, 1
            arrays["positions"][row] = np.maximum(np.arange(length) - (place.start or 0), 0)
        return {name: arrays[role].astype(type_.dtype or "int64") for role, (name, type_) in self.inputs.items()}

    def row(self, ids: Sequence[int], types: Sequence[int]) -> tuple[dict[str, Any], slice]:
        """One text's inputs, and its tokens' place. Where a mask hides padding, near lengths become equal."""
        length = len(ids)
        if "mask" in self.inputs and not self.text.pad_left:  # Padding on the left would move the positions.
            length = min(
                max(8, 1 << (length - 1).bit_length()) if self._compiles else -(-length // 4) * 4, self.longest
            )
        length = self.fixed or length
        inputs = self.padded([(ids, types)], length)
        return {name: value[0] for name, value in inputs.items()}, self.place(len(ids), length)

    def prepare(self, item: Any) -> tuple[list[dict[str, Any]], slice]:
        (encoding,) = self.encoded([item])
        if not encoding.ids:
            raise GraphrtError("The text has no tokens.")
        row, place = self.row(encoding.ids, encoding.type_ids)
        return [row], place

    def blank(self, count: int) -> dict[str, Any]:
        """A batch that only shows what the model gives."""
        return self.padded([np.zeros((2, 2), int)] * count, self.fixed or min(8, self.longest))

    def dataset(
        self, examples: Examples, targets: Callable[[np.ndarray], Any], _: Options, apart: bool = False
    ) -> Dataset:
        """With `apart`, a pair is two sequences: a batch holds all its first texts, and then the second ones."""
        spool, lengths, cut = Spool(), array.array("i"), 0
        remaining, sides = (example.item for example in examples), 2 if apart else 1
        while chunk := list(itertools.islice(remaining, 256)):
            encodings = self.encoded([text for pair in chunk for text in pair] if apart else chunk)
            cut += sum(bool(each.overflowing) for each in encodings)
            tokens = [np.array([each.ids, each.type_ids], np.int32) for each in encodings]
            for start in range(0, len(tokens), sides):
                spool.append(example := tokens[start : start + sides])
                lengths.append(max(each.shape[1] for each in example))
        if "mask" not in self.inputs and not self.fixed:
            warnings.warn("The model has no input for a mask, so it will see the padding of short texts.", stacklevel=2)
        if cut:
            warnings.warn(f"{cut:,} texts are cut to {self.longest} tokens. --max-length sets that.", stacklevel=2)
        padded = np.full(len(lengths), self.fixed) if self.fixed else bucketed(np.array(lengths), self.longest)

        def read(rows: np.ndarray, _: Any) -> tuple[dict[str, Any], Any]:
            by_side = zip(*(spool[row] for row in rows), strict=True)
            return self.padded([each for side in by_side for each in side], padded[rows].max()), targets(rows)

        return Dataset(read, len(examples), padded)

    def _spelled(self, item: Any) -> Any:
        texts = list(item) if isinstance(item, tuple | list) and len(item) == 2 else [item]
        if not all(isinstance(text, str) for text in texts):
            raise GraphrtError(f"The model takes a text or a pair of texts, but got {item!r:.60}.")
        texts[0] = self.text.prefix + texts[0]
        texts = [text.lower() for text in texts] if self.text.lower_case else texts
        return tuple(texts) if texts[1:] else texts[0]


@functools.lru_cache(2)
def _set_up(text: Text, fixed: int | None) -> tuple[Any, int, int]:
    """A tokenizer that cuts and does not pad, the length that it cuts to, and the padding's id."""
    tokenizer = tokenizer_of(text)
    longest = text.max_length or fixed or (tokenizer.truncation or {}).get("max_length", USUAL_LENGTH)
    if (longest := min(longest, fixed or MOST_TOKENS)) <= tokenizer.num_special_tokens_to_add(True):
        raise GraphrtError(f"A length of {longest} tokens leaves no room for a text. Raise --max-length.")
    ids = (text.pad_id, (tokenizer.padding or {}).get("pad_id"), *map(tokenizer.token_to_id, ("[PAD]", "<pad>")), 0)
    tokenizer.no_padding()
    tokenizer.enable_truncation(longest, direction="left" if text.cut_left else "right")
    return tokenizer, longest, next(id_ for id_ in ids if id_ is not None)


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
