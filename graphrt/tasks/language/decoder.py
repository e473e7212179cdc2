"""A language model made ready for steps: its cache grows in place, and only chosen positions get logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Output
from graphrt.ir.graph import Graph, Node
from graphrt.model import Model
from graphrt.passes.prune import prune
from graphrt.runtime.plan import plan_for
from graphrt.tasks.language.layout import Layout, Past, layout_of

PIECE = 256  # Tokens of a prompt in one run.
_LINE = 64  # Bytes, of the processor's cache.
_PICKS, _ROOM = "graphrt.picks", "graphrt.room/"


@dataclass(eq=False)
class Cache:
    """What a batch of texts has left in the model. A room is [batch, heads, steps that fit, width]."""

    rooms: dict[str, np.ndarray]
    carried: dict[str, np.ndarray]  # The parts that are handed from output to input, and so are copied in each step.
    lengths: np.ndarray  # The tokens of each text.
    used: int = 0  # The steps of the rooms that are in use, padding included.

    def only(self, rows: Sequence[int]) -> "Cache":
        rooms = {name: room[list(rows)] for name, room in self.rooms.items()}
        return replace(self, rooms=rooms, lengths=self.lengths[list(rows)])

    def make_room(self, steps: int) -> None:
        """Growing by half keeps the copies to a few. The rooms share one block, so that it gets huge pages."""
        if not self.rooms or next(iter(self.rooms.values())).shape[2] >= steps:
            return
        old, steps = self.rooms, steps + max(steps // 2, PIECE)
        sizes = [room.shape[0] * room.shape[1] * steps * room.shape[3] * room.itemsize for room in old.values()]
        block = np.zeros(sum(sizes) + _LINE, np.uint8)
        parts = np.split(block[-block.ctypes.data % _LINE :], np.cumsum(sizes))[:-1]
        self.rooms = {}
        for (name, room), part in zip(old.items(), parts, strict=True):
            self.rooms[name] = part.view(room.dtype).reshape(*room.shape[:2], steps, room.shape[3])
            self.rooms[name][:, :, : self.used] = room[:, :, : self.used]


class Decoder:
    """It runs on the CPU's direct executor. Several threads may use it, each with a cache of its own."""

    def __init__(self, model: Model) -> None:
        self.layout = layout = layout_of(model.program)
        g = Graph(model.program)
        kinds = {past: _grow_in_place(g, past) for past in layout.pasts}
        self._growing = [past for past, kind in kinds.items() if kind]
        self._carried = [past for past, kind in kinds.items() if not kind]
        self._pads_left = "concat" in kinds.values()  # All rows then get their new keys at the same step.
        told = not self._pads_left or "positions" in layout.tokens
        is_free = not isinstance((layout.tokens["ids"].type.shape or (None,))[0], int)
        self.can_rewind = bool(kinds) and not self._carried
        self.can_batch = (
            self.can_rewind and len({*kinds.values()}) == 1 and "mask" in layout.tokens and told and is_free
        )
        g.outputs = [Output(name, name) for name in (layout.logits.value, *(past.present for past in self._carried))]
        _pick_positions(g, layout)
        program = prune(g.finish(overrides=()))
        settings: dict[str, Any] = model._settings | {"executor": "direct", "buckets": None, "pad_values": None}
        own = Model(program, {name: model.params[name] for name, _, _ in program.params}, "cpu", **settings)
        self._bound = own._current_weights().for_plan(plan_for(program, {}, None, own._options, training=False))
        self._threads = own._threads
        self._measured = [past.name for past in self._growing if past.name in dict(program.inputs)]
        if not layout.pasts:
            self._require_causal()

    def start(self) -> Cache:
        """The cache of one text without tokens. A model that has none gets all its tokens again in each step."""
        rooms = {past.name: np.zeros((1, *past.shape), _wide(past)) for past in self._growing}
        carried = {past.name: np.zeros((1, *past.shape), past.dtype) for past in self._carried}
        return Cache(rooms, carried if self.layout.pasts else {"": np.zeros((1, 0), int)}, np.zeros(1, int))

    def joined(self, caches: Sequence[Cache]) -> Cache:
        """The caches of single texts as one batch."""
        lengths = np.array([cache.used for cache in caches])
        rooms = {past.name: np.zeros((len(caches), *past.shape), _wide(past)) for past in self._growing}
        (batch := Cache(rooms, {}, lengths)).make_room(used := int(lengths.max()))
        for row, cache in enumerate(caches):
            start = used - cache.used if self._pads_left else 0
            for name, room in cache.rooms.items():
                batch.rooms[name][row, :, start : start + cache.used] = room[0, :, : cache.used]
        return replace(batch, used=used)

    def read(self, cache: Cache, tokens: Sequence[int]) -> np.ndarray:
        """Add the tokens of one text, and give the logits of the one that follows."""
        cache.make_room(cache.used + len(tokens))
        for start in range(0, len(tokens), size := PIECE if self.layout.pasts else len(tokens)):
            logits = self.step(cache, np.array([tokens[start : start + size]]))
        return logits[0, 0]

    def losses(self, tokens: np.ndarray, scored: np.ndarray) -> Iterator[np.ndarray]:
        """The negative logarithms of the probabilities of those `tokens` that are `scored`, piece by piece."""
        cache, last = self.start(), int(np.flatnonzero(scored)[-1])
        for start in range(0, last, PIECE):
            end = min(start + PIECE, last)
            picks = np.flatnonzero(scored[start + 1 : end + 1])
            logits = self.step(cache, tokens[None, start:end], picks if len(picks) else None)[0, : len(picks)]
            logits = logits.astype(np.float32, copy=False)
            logits -= logits.max(1, keepdims=True)
            own = logits[np.arange(len(picks)), tokens[start + 1 + picks]]
            yield np.log(np.exp(logits, out=logits).sum(1)) - own

    def step(self, cache: Cache, ids: np.ndarray, picks: np.ndarray | None = None) -> np.ndarray:
        """Add `ids`, [batch, time]. Gives the logits at the positions `picks` among them: by default, the last."""
        picks = np.array([ids.shape[1] - 1]) if picks is None else picks
        if not self.layout.pasts:
            picks, ids = picks + cache.used, np.concatenate([cache.carried[""], ids], axis=1)
            cache.carried[""], cache.lengths, cache.used = ids, np.zeros(1, int), 0
        used, lengths = cache.used + ids.shape[1], cache.lengths + ids.shape[1]
        cache.make_room(used)
        mask = np.arange(used)[:: -1 if self._pads_left else 1] < lengths[:, None]
        inputs = self.layout.token_inputs(ids, mask, cache.lengths) | cache.carried
        inputs[_PICKS] = picks.astype(np.int64, copy=False)
        lent = {_ROOM + name: room for name, room in cache.rooms.items()}
        lent |= {name: cache.rooms[name][:, :, : cache.used] for name in self._measured}
        logits, *presents = self._bound.run(inputs, 0, None, self._threads, lent).values()
        cache.carried |= {past.name: present for past, present in zip(self._carried, presents, strict=True)}
        cache.lengths, cache.used = lengths, used
        return logits

    def _require_causal(self) -> None:
        texts = (np.array([[1, 2, 3, 4, *range(start, start + 4)]]) for start in (5, 9))
        first, second = (self.step(self.start(), ids, np.arange(4)) for ids in texts)
        if not np.allclose(first, second, atol=0.02 * float(np.std(first))):
            raise GraphrtError("The model's tokens see later ones, so it is an encoder and cannot continue a text.")


def _wide(past: Past) -> np.dtype:
    """A CPU computes with 16-bit floats in float32."""
    return np.dtype(np.float32) if past.dtype.itemsize < 4 else past.dtype


def _grow_in_place(g: Graph, past: Past) -> str | None:
    """Let the op that appends to `past` write into a room. Gives that op's kind, or None if there is no such op."""
    copies, value = list[Node](), past.name
    while len(readers := _data_readers(g, value)) == 1 and _only_copies(g, readers[0], value):
        copies.append(readers[0])
        value = readers[0].outputs[0]
    if len(readers) != 1 or len(past.shape) != 3 or past.shape[1] or (node := readers[0]).operand(0) != value:
        return None
    present = past.present
    while (maker := g.producer(present)) and maker is not node and _only_copies(g, maker, maker.operand(0)):
        present = maker.inputs[0]
    appends = node.kind == "concat" and len(node.inputs) == 2 and node.attr("axis") in (2, -2)
    if maker is not node or not (appends or node.kind == "extend_cache"):
        return None
    g.at(node)
    room = g.input(_ROOM + past.name, [None, past.shape[0], None, past.shape[2]], _wide(past))
    new, *place = node.inputs[1:]
    if appends:
        start, time = (g.op("shape", name, start=2, end=3) for name in (past.name, new))
        place = [start, g.op("add", start, time)]
    g.replace(node, g.op("_grow_cache", room, new, *place))
    for copy in (copy for copy in reversed(copies) if copy.live):  # Only their shapes are read now.
        g.replace(copy, past.name)
    return node.kind


def _data_readers(g: Graph, value: str) -> list[Node]:
    return [node for node in g.readers[value] if value in node.data_inputs()]


def _only_copies(g: Graph, node: Node, value: str) -> bool:
    """Exporters cast a cache, or join it to an empty tensor."""
    if node.kind == "concat":
        others = [g.producer(name, "constant") for name in node.inputs if name != value]
        return len(others) == len(node.inputs) - 1 and all(n and not n.attrs["value"].array.size for n in others)
    return (node.kind == "identity" or node.signature.casts) and node.operand(0) == value


def _pick_positions(g: Graph, layout: Layout) -> None:
    """Have the head read only the positions in the input `_PICKS`."""
    head = {op.outputs for op in layout.head_of(g.program).ops}
    readers = [node for node in g.nodes if layout.hidden in node.inputs and node.outputs in head] or [g.end]
    g.at(readers[0])
    picked = g.op("gather", layout.hidden, g.input(_PICKS, [None], "int64"), axis=1)
    for node in readers:
        g.rewire(node, [picked if name == layout.hidden else name for name in node.inputs])
