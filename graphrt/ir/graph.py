"""The one mutable graph. A `Program` stays immutable: a graph is made from one, and `finish` gives the next.

An op that is added is a draft until something reads its result, and an op goes when its last reader does. So a rule may
give up halfway, and may use again any value that is defined by then.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphrt.ir.builder import Builder
from graphrt.ir.claims import Held
from graphrt.ir.facts import UNKNOWN, from_type, settled
from graphrt.ir.inference import Inference
from graphrt.ir.node import Node
from graphrt.ir.program import Input, Op, Output, Param, Program
from graphrt.ir.reading import Reading
from graphrt.ir.schema import OPAQUE, SIGNATURES, has_effects

Rule = Callable[["Graph", Node], str | Sequence[str] | None]
"""Gives the value, or the values, that stand for the node's results; or None to leave it."""


class Graph(Reading, Builder):
    """A builder that starts from a program, and knows each value's producer, readers and type.

    A value keeps its name and its fact when it is replaced. So after a change of shapes or dtypes, make a new graph.
    """

    def __init__(self, program: Program, held: Held | None = None, inference: Inference | None = None) -> None:
        Reading.__init__(self, program, held, inference)
        Builder.__init__(self, [*program.arguments, *self.producers])
        self.inside: tuple[str, ...] = ()  # The kinds of the ops whose sub-program this is, the outermost first.
        self.tally: Counter[str] = Counter()  # For rules to count what they did.
        self.memo: dict[str, Any] = {}  # For what a matcher works out. Any change empties it.
        self._inputs, self._params = list(program.inputs), list(program.params)
        self._outputs, self._overrides = list(program.outputs), list(program.overrides)
        self._alias: dict[str, str] = {}  # What a value that was replaced, or renamed, is called now.
        self._made: set[str] = set()  # The generated names, which give way to the name of what they replace.
        self._count, self._cursor, self._refused = len(self._taken), self.end, False

    @property
    def params(self) -> dict[str, Param]:
        return {param.name: param for param in self._params}

    @property
    def outputs(self) -> list[Output]:
        return [item._replace(value=name) for item, name in zip(self._outputs, self.end.inputs, strict=True)]

    @outputs.setter
    def outputs(self, outputs: Sequence[Output]) -> None:
        self._outputs = list(outputs)
        self.rewire(self.end, [output.value for output in outputs])

    # Adding: `op`, `ops`, `constant`, `input`, `param` and `output` are the builder's.

    def at(self, node: Node, origin: str = "") -> None:
        """Put the next ops just ahead of `node`, by default with its origin. At first they go ahead of `end`."""
        self._cursor, self.origin, self._refused = node, origin or node.op.origin, False

    def again(self, node: Node, operands: Mapping[int, str] | None = None, /, **attrs: Any) -> tuple[str, ...]:
        """Add the node's op once more, with other operands at these positions, and with these attributes changed."""
        inputs = [(operands or {}).get(at, name) for at, name in enumerate(node.inputs)]
        outputs = [name and self.fresh() for name in node.outputs]
        return self.ops(node.op.kind, *inputs, outputs=outputs, **{**node.attrs, **attrs})

    def fresh(self) -> str:
        self._made.add(name := Builder.fresh(self))
        return name

    def _declare(self, item: Input | Param) -> str:
        self.facts[item.name] = settled(from_type(item.type))
        if isinstance(item, Param):
            self.weights.add(item.name)
            self.fixed.add(item.name)
        return super()._declare(item)

    def output(self, name: str, value: str, shape: Any = None, dtype: Any = None) -> None:
        super().output(name, value, shape, dtype)
        self.rewire(self.end, (*self.end.inputs, value))

    def _add(self, op: Op) -> None:
        facts, signature = self.facts, SIGNATURES[op.kind]
        node = Node(op, OPAQUE if self.held and self._is_held(op) else signature)
        self._refused |= node.signature is OPAQUE
        results = () if op.subprograms else self.inference.results(op, [*map(facts.get, op.inputs)])
        for index, name in enumerate(op.outputs):
            if name:
                facts[name] = settled(results[index]) if index < len(results) else UNKNOWN
                self.producers[name] = node
        if self._fixed and self._fixed.issuperset(op.inputs) and signature.is_pure:
            self._fixed.update(op.outputs)
        if self._cursor.before is None:
            self._cursor.before, self._inserted = [], True
        self._cursor.before.append(node)
        if signature.effects:
            self._link(node)

    # Changing.

    def apply(self, rule: Rule, *kinds: str) -> int:
        """Offer `rule` each node of `kinds`, or each but the opaque ones, in order. Returns how many it replaced."""
        count, wanted = 0, set(kinds)
        for node in [n for n in self._flat()[:-1] if (n.kind in wanted if kinds else n.signature is not OPAQUE)]:
            if node.live:
                self._cursor, self.origin, self._refused = node, node.op.origin, False
                if values := rule(self, node):
                    count += self.replace(node, values)
        self.at(self.end)
        self._fixed = set()  # What was replaced may have made more values fixed.
        return count

    def sweep(self, rule: Rule) -> None:
        """`apply`, for a rule that drops many ops and asks for no readers: those are found again only at the end."""
        alias, kept = self._alias, []  # An alias made here leads straight to a value that stays.
        for node in [*self.nodes, self.end]:
            if (inputs := node.inputs) and not alias.keys().isdisjoint(inputs):
                node.inputs = tuple(map(alias.get, inputs, inputs))
            self._cursor, self.origin, self._refused = node, node.op.origin, False
            values = node.signature is not OPAQUE and rule(self, node)
            if drafts := node.before:
                node.before = None
                for draft in drafts:
                    draft.inputs = tuple(map(self._current, draft.inputs))
                kept += drafts
            if not values or self._refused:
                kept.append(node)
            elif drafts and drafts[-1].outputs == values:
                for old, new in zip(node.outputs, values, strict=True):
                    self._rename(drafts[-1], new, old)
            else:
                for old, new in zip(node.outputs, (values,) if type(values) is str else values, strict=True):
                    alias[old] = self._current(new) if new in alias else new
        self._order, self._inserted, self._fixed = kept, False, set()
        self.memo.clear()
        self._index()

    def replace(self, node: Node, values: str | Sequence[str]) -> bool:
        """Let `values` stand for the node's results, or for those of them that are not "" there.

        This is refused if a user's kernel could receive one of the ops added since `at`.
        """
        if self._refused:
            return False
        self.memo.clear()
        left = list(node.outputs)
        for index, value in enumerate((values,) if isinstance(values, str) else values[: len(left)]):
            if value and left[index] and (value := self._current(value)) != left[index]:
                self._substitute(left[index], value)
                left[index] = ""
        if any(left):
            node.outputs = tuple(left)
        if node.live and not any(map(self.readers.get, left)):
            self._unlink(node)
        return True

    def rewire(self, node: Node, inputs: Sequence[str]) -> None:
        """Have `node`, which may be opaque, read other values. They must be defined ahead of it."""
        old = Node(node.op, OPAQUE)
        old.inputs, node.inputs = node.inputs, tuple(inputs)
        self.memo.clear()
        if node.live:
            for name in filter(None, old.inputs):
                self.readers[name][self.readers[name].index(node)] = old
            self._link(node)
            self._unlink(old)

    def finish(self, **changes: Any) -> Program:
        """The program as it is now, with all its arguments. `changes` are to its other fields."""
        overrides = (item for item in self._overrides if item.name not in self.producers or self.readers[item.name])
        fields: Any = {"inputs": self._inputs, "params": self._params, "outputs": self.outputs, "overrides": overrides}
        ops = tuple([node.finish() for node in self.nodes])
        return replace(self.program, ops=ops, **{name: tuple(items) for name, items in fields.items()} | changes)

    def part(self, name: str) -> Program:
        """The program that gives one value from the parameters, even a draft's."""
        needed, pending, read = set[Node](), [name], set[str]()
        while pending:
            read.add(value := self._current(pending.pop()))
            if (node := self.producers.get(value)) and node not in needed:
                needed.add(node)
                pending += node.inputs
        ops = (n.op.rewired(tuple(map(self._current, n.inputs)), n.outputs) for n in self._flat() if n in needed)
        params = tuple(param for param in self._params if param.name in read)
        return Program((), params, tuple(ops), (Output(name, self._current(name)),))

    def _program(self) -> Program:
        return self.finish()

    def _current(self, name: str) -> str:
        while name in self._alias:
            name = self._alias[name]
        return name

    def _substitute(self, old: str, new: str) -> None:
        source = self.producers.get(new)
        if source and new in self._made and not self.readers[new]:
            self._rename(source, new, old)
            wanted = bool(self.readers[old])
        else:
            self._alias[old], moved = new, self.readers.pop(old, ())
            for reader in moved:
                reader.inputs = tuple([new if name == old else name for name in reader.inputs])
            self.readers[new] += moved
            wanted = bool(moved)
        if wanted and source and not source.live:
            self._link(source)

    def _rename(self, source: Node, generated: str, name: str) -> None:
        source.outputs = tuple([name if item == generated else item for item in source.outputs])
        self.producers[name], self._alias[generated] = source, name
        (self._fixed.add if generated in self._fixed else self._fixed.discard)(name)

    def _link(self, node: Node) -> None:
        """Make `node` live, with all that it needs."""
        node.live, pending = True, [node]
        while pending:
            node = pending.pop()
            if not self._alias.keys().isdisjoint(node.inputs):
                node.inputs = tuple(map(self._current, node.inputs))
            for name in filter(None, node.inputs):
                self.readers[name].append(node)
                if (source := self.producers.get(name)) and not source.live:
                    source.live = True
                    pending.append(source)

    def _unlink(self, node: Node) -> None:
        """Drop `node`, and whatever only it needed."""
        node.live, pending, readers = False, [node], self.readers
        while pending:
            node = pending.pop()
            for name in filter(None, node.inputs):
                (others := readers[name]).remove(node)
                if others or not (source := self.producers.get(name)) or not source.live:
                    continue
                if not (len(source.outputs) > 1 and any(map(readers.get, source.outputs)) or has_effects(source.op)):
                    source.live = False
                    pending.append(source)
