"""Raw examples, which wait on disk, and their split. Memory holds a few bytes for each."""

import array
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.training.spool import Spool


class Example(NamedTuple):
    item: Any  # What `predict` takes.
    truth: Any  # The right answer, in the task's own form.
    where: str  # For messages: the file and line.
    key: int | None = None  # 64 bits that copies of the example share. By default they are those of `item`, a text.
    held_out: bool = False  # Whether the data itself sets it apart from training.


@dataclass(frozen=True, eq=False)
class Examples:
    """Some of a source's examples, in an order."""

    _spool: Spool
    rows: np.ndarray  # Their places in the source.
    _keys: np.ndarray  # Of the whole source, like the next two.
    _strata: np.ndarray | None
    _held_out: np.ndarray
    digest: str  # Of the source's keys and truths.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Example:
        return self._spool[self.rows[index]]

    def __iter__(self) -> Iterator[Example]:
        return (self._spool[row] for row in self.rows)

    def only(self, chosen: Any) -> "Examples":
        """Those that a mask, a slice or a list of places chooses."""
        return replace(self, rows=self.rows[chosen])

    def whole(self) -> "Examples":
        """All of the source's, in its order."""
        return replace(self, rows=np.arange(len(self._keys)))

    def own_split(self) -> tuple["Examples", "Examples"]:
        """Those that the data means for training, and those that it holds out, if any."""
        held = self._held_out[self.rows]
        return self.only(~held), self.only(held)

    def copies_in(self, others: "Examples") -> np.ndarray:
        """A mask of those that `others` has too."""
        return np.isin(self._keys[self.rows], others._keys[others.rows])

    def split(self, share: float, seed: int, by_copies: bool = True) -> tuple["Examples", "Examples"]:
        """The training examples, and a random `share` of each stratum to hold out. `by_copies` keeps those together."""
        keys = self._keys[self.rows] if by_copies else self.rows
        order = np.random.default_rng(seed).permutation(len(self))
        firsts = order[np.sort(np.unique(keys[order], return_index=True)[1])]
        held = max(round(len(firsts) * share), 1)
        if held >= len(firsts):
            raise GraphrtError(
                f"Holding out {held} of {len(firsts)} different examples leaves none to train on. Give more data."
            )
        chosen = firsts[:held] if self._strata is None else firsts[_evenly(self._strata[self.rows[firsts]], held)]
        out = np.isin(keys[order], keys[chosen])
        return self.only(order[~out]), self.only(order[out])


def gathered(examples: Iterable[Example], path: Path, stratum: Callable[[Any], Hashable] | None = None) -> Examples:
    """Read all of `examples`, which come from `path`."""
    spool, hasher, codes = Spool(), xxhash.xxh3_64(), dict[Hashable, int]()
    keys, strata, held_out = array.array("Q"), array.array("i"), array.array("b")
    for example in examples:
        spool.append(example)
        keys.append(text_key(example.item) if example.key is None else example.key)
        held_out.append(example.held_out)
        if stratum:
            strata.append(codes.setdefault(stratum(example.truth), len(codes)))
        hasher.update(keys[-1:].tobytes() + _bytes_of(example.truth))
    if not keys:
        raise GraphrtError(f"{path} has no examples.")
    by_stratum = np.array(strata) if stratum else None
    return Examples(
        spool, np.arange(len(keys)), np.array(keys), by_stratum, np.array(held_out, bool), hasher.hexdigest()
    )


def text_key(item: Any) -> int:
    """Texts that differ only in case or spacing are copies."""
    parts = item if isinstance(item, tuple | list) else [item]
    plain = "\0".join(" ".join(str(part).casefold().split()) for part in parts)
    return xxhash.xxh3_64_intdigest(plain.encode(errors="replace"))


def _bytes_of(truth: Any) -> bytes:
    """`repr` would abridge a large array."""
    if isinstance(truth, np.ndarray):
        return truth.tobytes()
    if isinstance(truth, dict | tuple | list):
        return b"\0".join(map(_bytes_of, truth.items() if isinstance(truth, dict) else truth))
    return ascii(truth).encode()


def _evenly(labels: np.ndarray, count: int) -> np.ndarray:
    """A mask of about `count` examples, with the same share of each class. Every class leaves an example out of it."""
    sizes, order = np.bincount(labels), np.argsort(labels, kind="stable")
    places = np.empty(len(labels))
    places[order] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    spare = np.flatnonzero(places + 1 < sizes[labels])
    if not len(spare):
        raise GraphrtError(
            "No label has two different examples, so none can be held out. Check which column has the labels; "
            "for quantities, give --task regression."
        )
    mask = np.zeros(len(labels), bool)
    mask[spare[np.argsort((places[spare] + 0.5) / sizes[labels[spare]], kind="stable")[:count]]] = True
    return mask
