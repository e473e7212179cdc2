"""Values that hold many samples, and the ways to move their batch from one axis to another."""

from collections.abc import Mapping, Sequence

from graphrt.edit.names import named_values
from graphrt.errors import GraphrtError
from graphrt.ir import Builder
from graphrt.ir.inference import Inference

STACKED = -1
"""The place of a batch that has a first axis of its own. At any other place, the samples are joined along that axis."""
Entry = int | str
"""A size: a number, or a value that holds it as a vector of one."""


def vector(b: Builder, entries: Sequence[Entry]) -> str:
    if all(isinstance(n, int) for n in entries):
        return b.constant(list(entries), "int64")
    return b.op("concat", *(n if isinstance(n, str) else [n] for n in entries))


def reshaped(b: Builder, x: str, entries: Sequence[Entry], name: str | None = None) -> str:
    """One size that is computed becomes -1, so that the shape stays a constant."""
    if sum(isinstance(n, str) for n in entries) == 1 and 0 not in entries:
        entries = [-1 if isinstance(n, str) else n for n in entries]
    return b.op("reshape", x, vector(b, entries), name=name, allow_zero=-1 not in entries)


class Placing(Builder):
    """A new program, in which a value of the old one keeps its name. `facts` are those of one sample."""

    def __init__(self, inference: Inference, places: Mapping[str, int]) -> None:
        super().__init__(named_values(inference.program))
        self.facts, self.places = inference.facts, dict(places)
        self.count = self.fresh()  # The number of samples, as a vector of one.
        self._forms: dict[tuple[str, int], str] = {}

    def is_free(self, name: str, place: int) -> bool:
        """Whether the batch gets there without any element moving."""
        low, high = sorted((max(self.places[name], 0), max(place, 0)))
        return all(n == 1 for n in (self.facts[name].shape or ())[low:high])

    def at(self, name: str, place: int) -> str:
        """The value with its batch at `place`. One that all samples share is repeated."""
        if self.places.get(name) == place:
            return name
        if (name, place) not in self._forms:
            self._forms[name, place] = self._moved(name, place) if name in self.places else self._repeated(name, place)
        return self._forms[name, place]

    def sizes(self, name: str) -> list[Entry]:
        """The shape of one sample of a value."""
        if self.facts[name].shape is None:
            raise GraphrtError(f"{name!r} is a list with an item for each sample, which only an output can be.")
        place, sizes = self.places[name], list(self.facts[name].shape)
        for axis, size in enumerate(sizes):
            if type(size) is not int:
                start = axis + (place == STACKED)
                size = self.op("shape", self.at(name, place), start=start, end=start + 1)
                sizes[axis] = self.op("div", size, self.count) if axis == place else size
        return sizes

    def with_batch(self, sizes: Sequence[Entry], place: int) -> list[Entry]:
        if place == STACKED:
            return [self.count, *sizes]
        size = sizes[place]
        many = self.count if size == 1 else self.op("mul", self.count, size if isinstance(size, str) else [size])
        return [*sizes[:place], many, *sizes[place + 1 :]]

    def _moved(self, name: str, place: int) -> str:
        x = self.at(name, held := self.places[name])
        if held == STACKED and self.facts[name].shape is None:
            return self.op("flatten", self.op("move_axis", x, source=0, destination=place), start=place, stop=place + 1)
        sizes = self.sizes(name)
        if self.is_free(name, place):
            return reshaped(self, x, self.with_batch(sizes, place))
        if held != STACKED:
            x = reshaped(self, x, [*sizes[:held], self.count, *sizes[held:]])
        x = self.op("move_axis", x, source=max(held, 0), destination=max(place, 0))
        return x if place == STACKED else reshaped(self, x, self.with_batch(sizes, place))

    def _repeated(self, name: str, place: int) -> str:
        if place == STACKED:
            return self.op(
                "expand", self.op("unsqueeze", name, [0]), self.op("concat", self.count, self.op("shape", name))
            )
        return self.op("tile", name, vector(self, self.with_batch([1] * len(self.facts[name].shape), place)))
