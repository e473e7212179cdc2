"""Tags such as B-PER, and the entities that a row of them marks."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")


class Entity(NamedTuple):
    start: int
    end: int
    label: str


def has_prefix(tag: str) -> bool:
    return bool(_PREFIXED.fullmatch(tag))


def parts_of(tag: str) -> tuple[str, str]:
    """Its prefix and its label. A bare label goes on as long as it is repeated."""
    match = _PREFIXED.fullmatch(tag)
    return (match[1], match[2]) if match else ("I", tag)


def entities_in(tags: Sequence[str]) -> Iterator[Entity]:
    """By their places among the tags, in any of the schemes IO, IOB1, IOB2, IOBES and BILOU, as seqeval reads them."""
    start, before, open_label = 0, "", None
    for place, tag in enumerate([*tags, OUTSIDE]):
        prefix, label = ("", None) if tag == OUTSIDE else parts_of(tag)
        if label != open_label or prefix in ("B", "S", "U") or before in ("E", "L", "S", "U"):
            if open_label is not None:
                yield Entity(start, place, open_label)
            start = place
        before, open_label = prefix, label
