"""Write a program for one sample anew for any number, as `jax.vmap` would.

An op runs along one of its lanes, or by its rule for stacked samples. Any other waits, and those that wait run together
in a loop over the samples. So no sample can read another, whatever the data.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from graphrt.edit.placing import STACKED, Placing, reshaped, vector
from graphrt.errors import GraphrtError
from graphrt.ir import Input, Op, Output, Program, TensorType
from graphrt.ir.facts import to_type
from graphrt.ir.inference import Inference
from graphrt.ir.lanes import Lane, lanes_of
from graphrt.ir.schema import SIGNATURES, has_effects, is_random, operands_in
from graphrt.ir.sizes import Symbol, differ

# What a way to run an op costs, roughly. Only their order matters.
_SHARING, _RESHAPE, _REPEAT, _TRANSPOSE, _LOOP = 1, 4, 12, 40, 400
Way = tuple[int, Callable[[], None]]


class Mapped(Placing):
    def __init__(self, inference: Inference, places: Mapping[str, int]) -> None:
        super().__init__(inference, places)
        self.inference, self.program = inference, inference.program
        self.cost, self.in_lanes = 0, True  # The second says that no op has needed a loop or a rule for stacks.
        self.ragged: dict[str, Op] = {}  # Values whose shape may differ among samples, each with the op to blame.
        self._waiting: list[Op] = []
        self._unwritten: set[str] = set()  # Their results.
        self._steady = {size for name in self.program.arguments for size in self.facts[name].shape or ()}
        self._readers: defaultdict[str, set[int]] = defaultdict(set)
        for position, names in enumerate([*(op.inputs for op in self.program.ops), self._results]):
            for name in names:
                self._readers[name].add(position)
        self._done, self._last_ragged = 0, -1  # Positions: of the next op, and of the last that reads a ragged value.
        self._looped: set[int] = set()

    @property
    def _results(self) -> list[str]:
        return [output.value for output in self.program.outputs]

    def write(self) -> "Mapped":
        for self._done, op in enumerate(self.program.ops):  # noqa: B020
            self.origin = op.origin
            self._step(op)
            for name in filter(None, op.outputs):
                self._steady.update(() if name in self.ragged else self.facts[name].shape or ())
        return self

    def ops_so_far(self) -> tuple[Op, ...]:
        return tuple(self._ops)

    def at(self, name: str, place: int) -> str:
        if name in self._unwritten:
            self._write_loop()
        return super().at(name, place)

    def _held(self, name: str) -> str:
        return self.at(name, self.places[name]) if name in self.places else name

    def _step(self, op: Op) -> None:
        roles = SIGNATURES[op.kind].roles(len(op.inputs))
        mapped = [at for at, name in enumerate(op.inputs) if name in self.places]
        if not mapped and not is_random(op):
            return self._add(op)
        if has_effects(op):
            raise GraphrtError(f"The {op.label} would touch its file once for each sample.")
        if is_random(op) or (self._done <= self._last_ragged and not self._unwritten.isdisjoint(op.inputs)):
            return self._wait(op)
        if op.kind == "identity" and op.inputs[0] not in self._unwritten:
            self.places[op.outputs[0]] = self.places[op.inputs[0]]
            return self._add(op)
        if not (read := [at for at in mapped if roles[at] != "shaped"]):
            return self._on_shapes(op)
        cost, write = min(self._ways(op, read), key=lambda way: way[0], default=(_LOOP, partial(self._wait, op)))
        self.cost += cost
        return write()

    def _on_shapes(self, op: Op) -> None:
        """An op that reads no sample's elements gives what it gave for one."""
        name = op.outputs[0]
        if len(op.outputs) == 1 and (known := self.facts[name].array) is not None:
            self.constant(known, name=name)
        elif op.kind == "shape" and self.facts[op.inputs[0]].shape is not None:
            sizes = self.sizes(op.inputs[0])[op.attrs.get("start") : op.attrs.get("end")]
            self.op("cast", vector(self, sizes), dtype=self.facts[name].dtype, name=name)
        elif SIGNATURES[op.kind].elementwise:
            self._add(replace(op, inputs=tuple(map(self._held, op.inputs))))
        else:
            firsts = (self.op("gather", self.at(x, STACKED), 0) if x in self.places else x for x in op.inputs)
            self._add(replace(op, inputs=tuple(firsts)))

    def _ways(self, op: Op, read: list[int]) -> Iterator[Way]:
        signature, operands = SIGNATURES[op.kind], [self.facts.get(name) for name in op.inputs]
        if op.kind == "if" and 0 not in read:
            yield from self._through_branches(op)
        needed = read if signature.elementwise else [at for at, name in enumerate(op.inputs) if name in self.places]
        is_ranked = all(self.facts[name].shape is not None or self.facts[name].holder for name in op.outputs if name)
        for lane in lanes_of(op, operands) if is_ranked else ():
            if lane.operands.keys() >= set(needed):
                yield from self._along(op, lane)
        arrays = [at for at in signature.places(True, len(op.inputs)) if op.inputs[at]]
        result = self.facts.get(op.outputs[0]) if op.outputs else None
        is_typed = result and all(x.shape is not None for x in (result, *filter(None, operands)))
        if not (result and is_typed and set(arrays) >= set(read)):
            return
        cost = _SHARING * 2 + sum(self._cost(op.inputs[at], STACKED) for at in read)
        if signature.reshapes and all(type(n) is int for n in result.shape):
            yield cost, partial(self._reshape, op)
        elif signature.elementwise and op.attrs.get("axis", -1) == -1:
            if all(len(self.facts[op.inputs[at]].shape) <= len(result.shape) for at in arrays):
                yield cost, partial(self._stack_elements, op, read)
        elif signature.stacked and all(
            x.numbers is not None for at, x in enumerate(operands) if x and at not in arrays
        ):
            yield cost + _TRANSPOSE * (len(arrays) - len(read)), partial(self._stack, op, arrays)

    def _cost(self, name: str, place: int) -> int:
        if name not in self.places:
            return 0 if self.facts[name].shape[place] == 1 else _REPEAT
        return 0 if self.places[name] == place else _RESHAPE if self.is_free(name, place) else _TRANSPOSE

    def _along(self, op: Op, lane: Lane) -> Iterator[Way]:
        sizes = {at: self.facts[op.inputs[at]].shape[axis] for at, axis in lane.operands.items()}
        shared = {at for at in lane.stretches if sizes.get(at) == 1 and op.inputs[at] not in self.places}
        first, *others = (size for at, size in sizes.items() if at not in shared)
        if any(size != first if lane.stretches else differ(size, first) for size in others):
            return
        axes = {at: axis for at, axis in lane.operands.items() if at not in shared}

        def write() -> None:
            inputs = [self.at(x, axes[at]) if at in axes else self._held(x) for at, x in enumerate(op.inputs)]
            if lane.restates:
                inputs[lane.restates[0]] = self._restated(op, *lane.restates, axes[0])
            self._add(replace(op, inputs=tuple(inputs)))
            self.places.update((name, lane.result(index)) for index, name in enumerate(op.outputs) if name)

        result = self.facts.get(op.outputs[0])
        is_alone = result is None or not result.shape or result.shape[lane.result(0)] == 1
        yield _SHARING * (not is_alone) + sum(self._cost(op.inputs[at], axis) for at, axis in axes.items()), write

    def _restated(self, op: Op, at: int, element: int, axis: int) -> str:
        """The operand that states the result's shape, with the batch in it. A reshape's stays constant if it can."""
        stated = self.facts[op.inputs[at]]
        if op.kind == "reshape" and (dims := list(stated.numbers or ())) and not (0 in dims and any(op.attrs.values())):
            copies = axis == element and dims[element] == self.facts[op.inputs[0]].shape[axis]
            if -1 not in dims or (copies and not any(op.attrs.values())):
                dims[element] = 0 if -1 in dims else -1
                return self.constant(dims, "int64")
        factors = vector(self, self.with_batch([1] * len(stated.elements), element))
        return self.op("mul", self.op("cast", op.inputs[at], dtype="int64"), factors)

    def _reshape(self, op: Op) -> None:
        x, (name,) = op.inputs[0], op.outputs
        self.places[name] = place = 0 if self.facts[name].shape else STACKED
        x = self._held(x) if self.is_free(x, STACKED) else self.at(x, STACKED)
        reshaped(self, x, self.with_batch(self.facts[name].shape, place), name)

    def _stack_elements(self, op: Op, read: list[int]) -> None:
        inputs, rank = list(map(self._held, op.inputs)), len(self.facts[op.outputs[0]].shape)
        for at in read:
            lacking = range(1, 1 + rank - len(self.facts[op.inputs[at]].shape))
            x = self.at(op.inputs[at], STACKED)
            inputs[at] = self.op("unsqueeze", x, list(lacking)) if lacking else x
        self._add(replace(op, inputs=tuple(inputs)))
        self.places[op.outputs[0]] = STACKED

    def _stack(self, op: Op, arrays: list[int]) -> None:
        signature: Any = SIGNATURES[op.kind]
        self.in_lanes = False
        names = [self.at(name, STACKED) if at in arrays else name or None for at, name in enumerate(op.inputs)]
        y = signature.ask(signature.stacked, [self.facts.get(name) for name in op.inputs], op.attrs, self, names)
        self.places[self.op("identity", y, name=op.outputs[0])] = STACKED

    def _through_branches(self, op: Op) -> Iterator[Way]:
        """All samples take the same branch. Both are written, and give their results at the same places."""
        branches = {}
        for side in ("then", "otherwise"):
            inner = self.inference.inner(op, side)
            given = zip(inner.program.arguments, op.inputs[1:], strict=True)
            branches[side] = Mapped(inner, {own: self.places[x] for own, x in given if x in self.places}).write()

        def write() -> None:
            wanted: list[int | None] = []
            for index, name in enumerate(op.outputs):
                first, second = (branch.places.get(branch._results[index]) for branch in branches.values())
                agree = first == second and (first is None or not name or self.facts[name].shape is not None)
                wanted.append(place := first if agree else STACKED)
                if name and place is not None:
                    self.places[name] = place
            self.in_lanes &= all(branch.in_lanes for branch in branches.values())
            attrs = {side: branch._as_branch(wanted) for side, branch in branches.items()}
            self._add(replace(op, inputs=(*map(self._held, op.inputs), self.count), attrs=attrs))

        if not any(name in branch.ragged for branch in branches.values() for name in branch._results):
            yield sum(branch.cost for branch in branches.values()), write

    def _as_branch(self, places: list[int | None]) -> Program:
        outputs = [
            Output(name, value if place is None else self.at(value, place), TensorType(None, type_.dtype))
            for (name, value, type_), place in zip(self.program.outputs, places, strict=False)
        ]
        inputs = (Input(name, TensorType()) for name in (*self.program.arguments, self.count))
        return Program(tuple(inputs), (), tuple(self._ops), tuple(outputs))

    def _wait(self, op: Op) -> None:
        decides = op.subprograms or not self.places.keys().isdisjoint(operands_in(op, "static", "host"))
        cause = next((self.ragged[name] for name in op.inputs if name in self.ragged), op if decides else None)
        self.in_lanes = False
        self._waiting.append(op)
        self._looped.add(self._done)
        for name in filter(None, op.outputs):
            self.places[name] = STACKED
            self._unwritten.add(name)
            if self.facts[name].holder or (cause and not self._is_steady(name)):
                self.ragged[name] = cause or op
                self._last_ragged = max([self._last_ragged, *self._readers[name]])

    def _is_steady(self, name: str) -> bool:
        shape = self.facts[name].shape
        return shape is not None and all(self._steady.issuperset(n.atoms or [n]) for n in shape if type(n) is Symbol)

    def _write_loop(self) -> None:
        """One scan for all the ops that wait. It gives those of their results that anything else reads."""
        ops, made, self._waiting, self._unwritten = self._waiting, self._unwritten, [], set()
        read = dict.fromkeys(name for op in ops for name in op.inputs if name and name not in made)
        mapped, shared = (
            [name for name in read if name in self.places],
            [name for name in read if name not in self.places],
        )
        rows = [self.at(name, STACKED) for name in mapped]
        if not mapped:
            mapped, rows = [self.fresh()], [self.op("range", 0, self.op("gather", self.count, 0), 1)]
        results = [name for op in ops for name in op.outputs if name and self._readers[name] - self._looped]
        outputs = tuple(Output(name, name, to_type(self.facts[name])) for name in results)
        body = Program(tuple(Input(name, TensorType()) for name in mapped + shared), (), tuple(ops), outputs)
        attrs = {"body": body, "carried": 0, "scanned": len(rows)}
        self._add(Op("scan", (*rows, *shared), results, attrs, ops[0].origin))
        self._looped = set()
