"""Which of a table's columns to read: those that the flags name, or those with the usual names."""

import re
from collections.abc import Sequence

from graphrt.errors import GraphrtError
from graphrt.tasks.data.decoding import has_picture_suffix
from graphrt.tasks.data.tables import Match, Misfit

_LABELS = (
    *("label", "labels", "class", "classname", "category", "target", "sentiment", "intent", "topic", "tag", "y"),
    *("tags", "classes", "categories", "topics"),
)
_SCORES = ("score", "rating", "stars", "similarity")
_TEXTS = ("text", "sentence", "review", "reviewtext", "message", "content", "comment", "body", "tweet", "utterance")
_PATHS = ("path", "file", "filename", "filepath", "image", "imagepath", "img", "imgpath", "picture", "photo")
_TRANSCRIPTS = ("text", "transcription", "transcript", "words", "label")
_FIRSTS = ("query", "question", "anchor", "premise", "first", "left", "source")
_SECONDS = ("positive", "answer", "passage", "document", "doc", "response", "hypothesis", "second", "right")
_PAIRS = [
    *((stem + a, stem + b) for stem in ("text", "sentence", "question", "") for a, b in ("12", "ab")),
    ("text", "textpair"),
    *((first, second) for first in _FIRSTS for second in _SECONDS),
]
_BOXES = (
    *(("xmin", "ymin"), ("x1", "y1"), ("x0", "y0"), ("left", "top"), ("xcenter", "ycenter"), ("cx", "cy")),
    *(("x", "y", "w", "h"), ("x", "y", "width", "height"), ("bboxx", "bboxy"), ("bbox",), ("boxes",), ("box",)),
)
_BOOKKEEPING = re.compile(r"|id|idx|index|no|row|split|unnamed\d+")


class _Header:
    """Hands out each column once, and counts those that it found by name."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.cells, self.named = cells, 0
        self.keys = [_key(cell) for cell in cells]
        self.free = [index for index, key in enumerate(self.keys) if not _BOOKKEEPING.fullmatch(key)]

    def take(self, names: Sequence[str]) -> int | None:
        """The first of `names` that is free."""
        key = next((name for name in names if name in (self.keys[index] for index in self.free)), None)
        return None if key is None else self._claim([index for index in self.free if self.keys[index] == key])

    def take_asked(self, name: str, flag: str) -> int:
        exact = [index for index, cell in enumerate(self.cells) if cell == name]
        if not (found := exact or [index for index, key in enumerate(self.keys) if key and key == _key(name)]):
            raise GraphrtError(f"There is no column {name!r}, which {flag} names. {self._listed()}")
        return self._claim(found)

    def take_pair(self) -> list[int]:
        free = {self.keys[index] for index in self.free}
        pair = next((pair for pair in _PAIRS if free.issuperset(pair)), ())
        return [index for key in pair if (index := self.take([key])) is not None]

    def the_other(self, what: str, flag: str) -> int:
        """The one column that is left, if the header has shown itself to be one."""
        if len(self.free) != 1 or not self.named:
            raise self.unclear(what, flag)
        return self.free.pop()

    def unclear(self, what: str, flag: str) -> GraphrtError:
        return GraphrtError(
            f"It is not clear which column holds the {what}. {self._listed()} "
            f"The file needs a header, and {flag} chooses a column by its name there."
        )

    def _claim(self, found: list[int]) -> int:
        if len(found) > 1:
            raise GraphrtError(f"{len(found)} columns are named {self.cells[found[0]]!r}. Rename all but one.")
        self.free = [index for index in self.free if index != found[0]]
        self.named += 1
        return found[0]

    def _listed(self) -> str:
        return f"The columns are {', '.join(repr(cell[:40]) for cell in self.cells[:20])}."


def labelled_texts(cells: Sequence[str], texts: Sequence[str], label: str | None) -> Match:
    """One text or two, and then the label."""
    header = _Header(cells)
    chosen = [header.take_asked(name, "--text-column") for name in texts]
    target = header.take_asked(label, "--label-column") if label else header.take(_LABELS + _SCORES)
    if not chosen and not (chosen := header.take_pair()):
        text = header.take(_TEXTS)
        chosen = [header.the_other("texts", "--text-column") if text is None else text]
    return Match([*chosen, header.the_other("labels", "--label-column") if target is None else target], header.named)


def unlabelled_texts(cells: Sequence[str], texts: Sequence[str]) -> Match:
    """One text or two."""
    header = _Header(cells)
    chosen = [header.take_asked(name, "--text-column") for name in texts] or header.take_pair()
    if not chosen:
        header.take(_LABELS + _SCORES)
        chosen = [header.the_other("texts", "--text-column") if (text := header.take(_TEXTS)) is None else text]
    return Match(chosen, header.named)


def text_pairs(cells: Sequence[str], texts: Sequence[str], by_name: bool = False) -> Match:
    """With `by_name`, the header must show a pair, and nothing else."""
    header = _Header(cells)
    if texts:
        return Match([header.take_asked(name, "--text-column") for name in texts], header.named)
    if (label := header.take([name for name in _LABELS + _SCORES if name != "target"])) is not None:
        raise GraphrtError(
            f"There is a column {cells[label]!r}, but contrastive training takes every pair as a match, and needs two "
            "texts in each row. Keep only the pairs that match, and name their two columns with --text-column."
        )
    if (chosen := header.take_pair()) and not (by_name and header.free):
        return Match(chosen, header.named)
    if (
        by_name
        or len(header.free) != 2
        or not all(re.fullmatch(r"[\w-]+( [\w-]+)?", cells[index]) for index in header.free)
    ):
        raise header.unclear("texts of a pair", "--text-column, given twice,")
    return Match(header.free, 1)


def labelled_pictures(cells: Sequence[str], path: str | None, label: str | None, lines: bool) -> Match:
    """The path, and then the label. With `lines`, that is the text in the picture. Two columns need no header."""
    pictures = [has_picture_suffix(cell) for cell in cells]
    if sorted(pictures) == [False, True] and not (path or label):
        return Match([pictures.index(True), pictures.index(False)], 0)
    if pictures == [True]:  # Not a title, but a row that lacks its label.
        return Match([0, 1], 0)
    header = _Header([] if any(pictures) else cells)
    header.cells = cells
    if box := next((names for names in _BOXES if set(names) <= set(header.keys)), None):
        raise Misfit(f"The column {box[0]!r} shows that this is a table of boxes, which this model does not take.")
    source = header.take_asked(path, "--path-column") if path else header.take(_PATHS)
    target = (
        header.take_asked(label, "--label-column")
        if label
        else header.take(_TRANSCRIPTS if lines else _LABELS + _SCORES)
    )
    source = header.the_other("pictures' paths", "--path-column") if source is None else source
    return Match([source, header.the_other("labels", "--label-column") if target is None else target], header.named)


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
