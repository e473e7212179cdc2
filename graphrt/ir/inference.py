"""The sweep over a program's ops, and through its control flow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Op, Output, Program, TensorType
from graphrt.ir.facts import RULES, UNKNOWN, Fact, dim, either, from_type, settled, single, to_type
from graphrt.ir.schema import SIGNATURES
from graphrt.ir.sizes import Size, Symbol

_MOST_ROUNDS = 4  # Of guessing a loop's state.
_MOST_NESTED_LOOPS = 3  # Each multiplies the work by its rounds, so deeper ones get an open state at once.
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, GraphrtError)


def infer(program: Program, opaque: Collection[str] = ()) -> Inference:
    """What is known about the values of a whole program. Nothing is about the results of the ops in `opaque`.

    The inputs' declared types are taken as true, since a run checks them. A sub-program's are not: use `inner`.
    """
    arguments = [from_type(item.type) for items in (program.inputs, program.params) for item in items]
    return Inference(program, arguments, opaque, 0)


def results_of(kind: str, attrs: Mapping[str, Any], args: list[Any]) -> Sequence[Fact]:
    """The facts of the first results of an op without a sub-program. It may add to `args`."""
    if kind not in RULES:
        return ()
    signature = SIGNATURES[kind]
    if (omitted := len(signature.operands) - len(args)) > 0:
        args += [None] * (omitted - signature.operands[-1].variadic)
    try:
        results = RULES[kind](*args, **{**signature.defaults, **attrs})
    except _MISFITS:  # The op would fail too, and its own message is the better one.
        return ()
    return (results,) if type(results) is Fact else results


class Inference:
    def __init__(self, program: Program, arguments: Sequence[Fact], opaque: Collection[str], depth: int) -> None:
        self.program, self._opaque, self._depth = program, opaque, depth
        if len(arguments) != len(program.arguments):
            arguments = [UNKNOWN] * len(program.arguments)
        self.facts: dict[str, Fact] = dict(zip(program.arguments, map(settled, arguments), strict=True))
        self._inner: dict[tuple[int, str], Inference] = {}
        self._overrides = {name: from_type(type_) for name, type_ in program.overrides}
        self._sweep()

    @cached_property
    def types(self) -> dict[str, TensorType]:
        """A dim is a number, None, or a name: then it has the size of one of the inputs' dims of that name."""
        return {name: to_type(fact) for name, fact in self.facts.items()}

    def constant(self, name: str) -> np.ndarray | None:
        """The data of a value that is the same in every run: a constant, or a few numbers that follow from such."""
        if name in self._constants:
            return self._constants[name].attrs["value"].array
        fact = self.facts[name]
        if (numbers := fact.numbers) is None or fact.dtype is None:
            return None
        return np.array(numbers, DTYPES[fact.dtype]).reshape(fact.shape)

    def inner(self, op: Op, attribute: str) -> Inference:
        """What is known inside the sub-program that `op`, one of this program's own Op objects, has as `attribute`."""
        if (id(op), attribute) not in self._inner:
            self._call(op, attribute, ())
        return self._inner[id(op), attribute]

    @cached_property
    def _constants(self) -> dict[str, Op]:
        ops = (op for op in self.program.ops if op.kind == "constant" and op.kind not in self._opaque)
        return {name: op for op in ops for name in op.outputs if name not in self._overrides}

    def _sweep(self) -> None:
        facts, overrides = self.facts, self._overrides
        facts.update((name, settled(either(facts[name], overrides[name]))) for name in overrides.keys() & facts.keys())
        for op in self.program.ops:
            results = self._results(op, [facts.get(name) for name in op.inputs])
            for index, name in enumerate(op.outputs):
                fact = results[index] if index < len(results) else UNKNOWN
                facts[name] = settled(either(fact, overrides[name]) if name in overrides else fact)
            facts.pop("", None)

    def _results(self, op: Op, args: list[Any]) -> Sequence[Fact]:
        if op.kind in self._opaque:
            return ()
        if op.kind not in _CONTROL:
            return results_of(op.kind, op.attrs, args)
        try:
            return _CONTROL[op.kind](self, op, args + [None] * (2 - len(args)) * (op.kind == "loop"))
        except _MISFITS:
            return ()

    def _call(self, op: Op, attribute: str, args: Sequence[Fact | None], loops: int = 0) -> list[Fact]:
        program = op.attrs[attribute]
        arguments = [arg or Fact(holder="optional") for arg in args]
        inner = self._inner[id(op), attribute] = Inference(program, arguments, self._opaque, self._depth + loops)
        return [inner.facts[output.value] for output in program.outputs]

    def _if(self, op: Op, args: list[Any]) -> list[Fact]:
        then, otherwise = self._call(op, "then", args[1:]), self._call(op, "otherwise", args[1:])
        if type(condition := single(args[0])) in (bool, int):
            return then if condition else otherwise
        return list(map(either, then, otherwise))

    def _loop(self, op: Op, args: list[Any]) -> list[Fact]:
        (count, condition, *rest), carried = args, op.attrs["carried"]
        first = [Fact("int64", ()), Fact("bool", ())]
        state, more = self._repeat(op, first, rest[:carried], rest[carried:], skipped=1)
        limit = None if count is None else single(count)
        has_steps = (count is None or (type(limit) is int and limit > 0)) and (
            condition is None or single(condition) is True
        )
        steps = limit if condition is None and (has_steps or (type(limit) is Symbol and limit.natural)) else None
        declared = op.attrs["body"].outputs[carried + 1 :]
        return [*state, *(_stacked(*pair, steps, has_steps) for pair in zip(more, declared, strict=True))]

    def _scan(self, op: Op, args: list[Any]) -> list[Fact]:
        carried, end = op.attrs["carried"], op.attrs["carried"] + op.attrs["scanned"]
        rows = [Fact(x.dtype, x.shape and x.shape[1:]) for x in args[carried:end]]
        state, more = self._repeat(op, [], args[:carried], rows + args[end:], skipped=0)
        steps, declared = dim(args[carried], 0), op.attrs["body"].outputs[carried:]
        has_steps = type(steps) is int and steps > 0
        return [*state, *(_stacked(*pair, steps, has_steps) for pair in zip(more, declared, strict=True))]

    def _repeat(
        self, op: Op, before: list[Fact], state: list[Fact], after: list[Fact], skipped: int
    ) -> tuple[list[Fact], list[Fact]]:
        """What holds for a loop's state before and after every step, and for the body's further results."""
        state = [either(fact, fact) for fact in state]
        for _ in range(_MOST_ROUNDS if self._depth < _MOST_NESTED_LOOPS else 0):
            results = self._call(op, "body", [*before, *state, *after], loops=1)[skipped:]
            wider = [either(fact, results[index]) for index, fact in enumerate(state)]
            if wider == state:
                return state, results[len(state) :]
            state = wider
        state = [UNKNOWN] * len(state)
        return state, self._call(op, "body", [*before, *state, *after], loops=1)[skipped + len(state) :]

    def _sequence_map(self, op: Op, args: list[Any]) -> list[Fact]:
        mapped = op.attrs["mapped"]
        items = [arg.item or UNKNOWN if arg.holder == "sequence" else _tensor(arg) for arg in args[:mapped]]
        results = self._call(op, "body", items + args[mapped:])
        return [Fact(holder="sequence", item=Fact(fact.dtype, _fixed_dims(fact))) for fact in results]

    def _run_program(self, op: Op, args: list[Any]) -> list[Fact]:
        return self._call(op, "program", args)

    def _run_program_grad(self, op: Op, args: list[Any]) -> list[Fact]:
        names = op.attrs["program"].arguments
        self._call(op, "program", [either(arg, arg) for arg in args[: len(names)]])
        given = dict(zip(names, args, strict=False))
        return [either(given[name], given[name]) for name in op.attrs.get("wrt") or ()]


_CONTROL: dict[str, Callable[[Inference, Op, list[Any]], list[Fact]]] = {
    "if": Inference._if,
    "loop": Inference._loop,
    "scan": Inference._scan,
    "sequence_map": Inference._sequence_map,
    "run_program": Inference._run_program,
    "run_program_grad": Inference._run_program_grad,
}


def _tensor(fact: Fact) -> Fact:
    return UNKNOWN if fact.holder else fact


def _fixed_dims(fact: Fact) -> tuple[Size, ...] | None:
    """A symbol that was made inside a body stands for another size at each step."""
    return None if fact.shape is None else tuple(n if type(n) is int else None for n in fact.shape)


def _stacked(row: Fact, declared: Output, steps: Size, has_steps: bool) -> Fact:
    """Without a step, the result has the body's declared type, with 0 for each dynamic dim."""
    fact = Fact(row.dtype, None if row.shape is None else (steps, *row.shape))
    if has_steps:
        return fact
    dims = (n if isinstance(n, int) else 0 for n in declared.type.shape or ())
    return either(fact, Fact(declared.type.dtype or "float32", (steps, *dims)))
