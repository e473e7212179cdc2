"""Type inference: each value's dtype, rank and known dims, found in one sweep without running anything.

What it says holds in every run that succeeds. What is not certain is left open.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program, TensorType
from graphrt.ir.claims import Held
from graphrt.ir.facts import UNKNOWN, Fact, either, from_type, settled, to_type
from graphrt.ir.schema import SIGNATURES

_MOST_ROUNDS = 4  # Of guessing a loop's state.
_MOST_NESTED_LOOPS = 3  # Each multiplies the work by its rounds, so deeper ones get an open state at once.
MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, GraphrtError)


def infer(program: Program, held: Held | None = None) -> Inference:
    """What is known about the values of a whole program. Of an op that is `held`, that is no result's elements.

    The inputs' declared types are taken as true, since a run checks them. A sub-program's are not: use `inner`.
    """
    arguments = [from_type(item.type) for items in (program.inputs, program.params) for item in items]
    return Inference(program, arguments, held, 0)


def infer_types(program: Program) -> dict[str, TensorType]:
    return infer(program).types


def results_of(kind: str, attrs: Mapping[str, Any], args: Sequence[Any], inner: Inner | None = None) -> Sequence[Fact]:
    """The facts of an op's first results. That of an omitted operand is None. An op with sub-programs needs `inner`."""
    signature = SIGNATURES[kind]
    if signature.types is None or (signature.has_programs and inner is None):
        return ()
    try:
        rule = signature.types
        results = signature.ask(rule, args, attrs, inner) if inner else signature.ask(rule, args, attrs)
    except MISFITS:  # The op would fail too, and its own message is the better one.
        return ()
    results = (results,) if type(results) is Fact else results
    return results if signature.builtin else [either(fact, fact) for fact in results]  # Which drops the elements.


def is_held(held: Held, op: Op, args: Sequence[Fact | None]) -> bool:
    """A kernel is chosen by the dtype of the op's first tensor, or else by its attribute, and by its layout."""
    dtype = next((arg.dtype for arg in args if arg and arg.holder != "sequence"), op.attrs.get("dtype"))
    return held(op.kind, dtype, op.attrs.get("layout", "nchw"))


class Inference:
    def __init__(self, program: Program, arguments: Sequence[Fact], held: Held | None, depth: int) -> None:
        self.program, self._held, self._depth = program, held or None, depth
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
        return self.facts[name].array

    def inner(self, op: Op, attribute: str) -> Inference:
        """What is known inside the sub-program that `op`, one of this program's own Op objects, has as `attribute`."""
        if (id(op), attribute) not in self._inner:
            Inner(self, op).call(attribute, ())
        return self._inner[id(op), attribute]

    @cached_property
    def _constants(self) -> dict[str, Op]:
        held = self._held and self._held("constant", None, "nchw")
        ops = (op for op in self.program.ops if op.kind == "constant" and not held)
        return {name: op for op in ops for name in op.outputs if name not in self._overrides}

    def _sweep(self) -> None:
        facts, overrides = self.facts, self._overrides
        facts.update((name, settled(either(facts[name], overrides[name]))) for name in overrides.keys() & facts.keys())
        constants: dict[Any, Sequence[Fact]] = {}  # A third of an export's ops are a few constants, over and over.
        for op in self.program.ops:
            if op.kind == "constant":
                if not (results := constants.get(key := op.attrs["value"].key, ())):
                    results = constants[key] = self.results(op, [])
            elif self._held or op.subprograms:
                results = self.results(op, [*map(facts.get, op.inputs)])
            else:
                results = results_of(op.kind, op.attrs, [*map(facts.get, op.inputs)])
            if len(op.outputs) == len(results) == 1 and not overrides and op.outputs[0]:
                facts[op.outputs[0]] = settled(results[0])
                continue
            for index, name in enumerate(op.outputs):
                fact = results[index] if index < len(results) else UNKNOWN
                facts[name] = settled(either(fact, overrides[name]) if name in overrides else fact)
            facts.pop("", None)

    def results(self, op: Op, args: list[Any]) -> Sequence[Fact]:
        held = self._held and is_held(self._held, op, args)
        if op.subprograms:  # A user's kernel may call them with anything.
            return () if held else results_of(op.kind, op.attrs, args, Inner(self, op))
        results = results_of(op.kind, op.attrs, args)
        return [either(fact, fact) for fact in results] if held else results


class Inner:
    """What the type rule of an op with sub-programs gets first, to look into them."""

    def __init__(self, outer: Inference, op: Op) -> None:
        self._outer, self._op = outer, op

    def call(self, attribute: str, args: Sequence[Fact | None], loops: int = 0) -> list[Fact]:
        outer, program = self._outer, self._op.attrs[attribute]
        arguments = [arg or Fact(holder="optional") for arg in args]
        inner = outer._inner[id(self._op), attribute] = Inference(program, arguments, outer._held, outer._depth + loops)
        return [inner.facts[output.value] for output in program.outputs]

    def repeat(
        self, before: Sequence[Fact], state: Sequence[Fact], after: Sequence[Fact], skipped: int
    ) -> tuple[list[Fact], list[Fact]]:
        """What holds for the state of the loop `body` before and after every step, and for its further results."""
        guess = [either(fact, fact) for fact in state]
        for _ in range(_MOST_ROUNDS if self._outer._depth < _MOST_NESTED_LOOPS else 0):
            results = self.call("body", [*before, *guess, *after], loops=1)[skipped:]
            wider = [either(fact, results[index]) for index, fact in enumerate(guess)]
            if wider == guess:
                return guess, results[len(guess) :]
            guess = wider
        guess = [UNKNOWN] * len(guess)
        return guess, self.call("body", [*before, *guess, *after], loops=1)[skipped + len(guess) :]
