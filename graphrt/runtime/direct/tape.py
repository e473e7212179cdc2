"""Bind a program once, then run it for any shapes.

Binding computes all that depends only on weights and constants, chooses each remaining op's kernel, lets it pack its
weights, and gives each value a slot and a last reader. What is left for a run is the loop in `Tape.run`.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numpy import ndarray

from graphrt.cpu.direct import LATER, Absorbing, Call
from graphrt.errors import GraphrtError
from graphrt.extras import import_jax
from graphrt.formats.shelf import let_go
from graphrt.ir import Op, Output, Program
from graphrt.ir.schema import SIGNATURES
from graphrt.kernels.base import Value
from graphrt.kernels.table import KERNELS, Key
from graphrt.passes.prune import prune
from graphrt.runtime.compiled import Compiler
from graphrt.runtime.direct.context import DirectContext
from graphrt.runtime.direct.memo import by_identity, by_shape
from graphrt.runtime.dispatch import as_result, failure, native_for
from graphrt.runtime.sharing import Sharing, is_pure

_GENERIC = Key()
_SMALL = 256  # Bytes.


class Settings(NamedTuple):
    compiler: Compiler  # For the kernels that only JAX can run.
    custom: frozenset[str] = frozenset()  # The ops that have a user's kernel.
    # Wraps each step, for the profiler. It is told the op's constant operands, and whether its kernel is native.
    observer: Callable[[Op, Sequence[Value], Call, bool], Call] | None = None


class Site(NamedTuple):
    """What a step needs only when it is out of the ordinary."""

    op: Op
    names: Sequence[str]  # Of the operands that the step is called with.
    results: tuple[int, ...]  # Slots.
    instead: Call | None  # Takes the operands that a native kernel has declined.


class Step(NamedTuple):
    call: Call
    operands: Callable[[list[Value]], Sequence[Value]]
    result: int
    dead: list[int]  # The slots that no later step reads.
    site: Site


_ABSENT, _UNUSED = -1, -2  # The last two slots: one is always None, and nothing reads the other.


class Tape:
    """`fixed` holds the arguments that are the same in every run. A run gets the others, or all, by position."""

    def __init__(
        self, program: Program, fixed: Mapping[str, Value], settings: Settings, shared: dict[str, Any] | None = None
    ) -> None:
        self._program, self._fixed, self._settings = program, fixed, settings
        self._template: list[Value] = [fixed.get(name) for name in program.arguments]
        self._steps: list[Step] = []
        self._bind(Sharing(program, shared))

    def run(self, args: Sequence[Value]) -> Sequence[Value]:
        slots = self._template.copy()
        slots[: len(args)] = args
        for call, operands, slot, dead, site in self._steps:
            try:
                result = call(*operands(slots))
                if type(result) is ndarray:
                    slots[slot] = result
                else:
                    _store(site, site.instead(*operands(slots)) if result is NotImplemented else result, slots)  # type: ignore[misc]
            except Exception as error:
                raise _named(replace(site.op, inputs=tuple(site.names)), operands(slots), error) from error
            result = None
            for slot in dead:
                slots[slot] = None
        return self._outputs(slots)

    def _bind(self, sharing: Sharing) -> None:
        program, known = self._program, dict(self._fixed)
        slots = {name: slot for slot, name in enumerate(program.arguments)} | {"": _ABSENT}
        reads = Counter(name for op in program.ops for name in op.inputs)
        reads.update(output.value for output in program.outputs)
        from_shapes: set[str] = set()  # Values that change only when a shape does.

        def slot_of(name: str) -> int:
            if name not in slots:
                slots[name] = len(self._template)
                self._template.append(sharing.value(name, known.get(name)))
            return slots[name]

        for op in program.ops:
            operands = [known.get(name, LATER) if name else None for name in op.inputs]
            dead: list[int] = []
            if is_pure(op) and not any(operand is LATER for operand in operands):
                known.update(self._fold(op, operands))
            else:
                wanted = max((index + 1 for index, name in enumerate(op.outputs) if name and reads[name]), default=0)
                call, names, instead = self._choose(op, operands, wanted, sharing)
                if op.kind in ("shape", "size") and op.kind not in self._settings.custom:
                    call = by_shape(call)
                    from_shapes.update(op.outputs)
                elif is_pure(op) and wanted == 1 and all(not n or n in from_shapes or n in known for n in names):
                    call = by_identity(_either(call, instead) if instead else call)
                    from_shapes.update(op.outputs)
                results = tuple(slot_of(name) if name and reads[name] else _UNUSED for name in op.outputs[:wanted])
                getter = _getter([slot_of(name) for name in names])
                site = Site(op, names, results, instead)
                self._steps.append(Step(call, getter, (*results, _UNUSED)[0], dead, site))
            for operand in operands:  # What has been folded or packed need not stay in memory.
                let_go(operand)
            for name in op.inputs:
                reads[name] -= 1
                if name and not reads[name] and known.pop(name, LATER) is LATER:
                    dead.append(slots[name])
        self._outputs = _getter([slot_of(output.value) for output in program.outputs])
        self._template += [None, None]

    def _fold(self, op: Op, operands: list[Value]) -> dict[str, Value]:
        if op.kind == "constant" and op.kind not in self._settings.custom:
            return dict.fromkeys(op.outputs[:1], op.attrs["value"].array)
        results: list[Value] = [None] * len(op.outputs)
        try:
            _store(Site(op, op.inputs, tuple(range(len(results))), None), self._body(op, operands)(*operands), results)
        except Exception as error:
            raise _named(op, operands, error) from error
        return {name: _frozen(result) for name, result in zip(op.outputs, results, strict=True) if name}

    def _choose(
        self, op: Op, operands: list[Value], wanted: int, sharing: Sharing
    ) -> tuple[Call, Sequence[str], Call | None]:
        """The op's kernel, the operands that it takes at run time, and what stands in when it declines."""
        names, instead = op.inputs, None
        call = None if op.kind in self._settings.custom else sharing.kernel(op, native_for, op, operands)
        if call is None:
            call = self._body(op, operands)
        elif isinstance(call, Absorbing):
            varying = [operand is LATER for operand in operands]
            names = tuple(name for name, varies in zip(names, varying, strict=True) if varies)
            call, instead = call.call, self._with_weights_again(op, operands)
        else:
            instead = self._body(op, operands)
        if self._settings.observer and (instead or not op.subprograms):
            call = self._settings.observer(op, operands, call, instead is not None)
        return _several(call, instead is not None) if wanted > 1 else call, names, instead

    def _body(self, op: Op, operands: Sequence[Value]) -> Call:
        signature, settings = SIGNATURES[op.kind], self._settings
        generic = KERNELS[op.kind].get(_GENERIC)
        if generic is None or not generic.builtin or signature.jax_only:
            return _jitted(op, None, settings.compiler)
        context = [DirectContext(op, operands, functools.partial(Tape, settings=settings))] if signature.context else []
        body = generic.function
        if context or op.attrs:
            body = functools.partial(body, *context, **op.attrs)
        return _jitted(op, body, settings.compiler) if op.kind in settings.custom else body

    def _with_weights_again(self, op: Op, operands: list[Value]) -> Call:
        """The op's body, for a kernel that has packed its weights. They are computed again if it ever declines, so that
        no second copy is kept. Small ones are kept, since finding what computes them walks the whole program."""
        program, fixed, settings = self._program, self._fixed, self._settings
        named = [(name, operand) for name, operand in zip(op.inputs, operands, strict=True) if operand is not LATER]
        small = {name: item for name, item in named if isinstance(item, ndarray) and item.nbytes <= _SMALL}
        names = [name for name, _ in named if name and name not in small]

        @functools.cache
        def bound() -> tuple[Call, list[Value]]:
            values = dict(small)
            if names:
                pure = tuple(filter(is_pure, program.ops))  # `prune` would keep those with effects.
                needed = prune(replace(program, ops=pure, outputs=tuple(Output(name, name) for name in names)))
                values.update(zip(names, Tape(needed, fixed, settings).run([]), strict=True))
            operands = [values.get(name, LATER) if name else None for name in op.inputs]
            return Tape(Program(), {}, settings)._body(op, operands), operands

        def instead(*args: Value) -> Any:
            (body, operands), given = bound(), iter(args)
            operands = [next(given) if operand is LATER else operand for operand in operands]
            try:
                return body(*operands)
            except Exception as error:
                raise _named(op, operands, error) from error

        return instead


def _jitted(op: Op, body: Call | None, compiler: Compiler) -> Call:
    import_jax()
    from graphrt.runtime.direct.jitted import jitted_where_needed

    return jitted_where_needed(op, body, compiler)


def _getter(slots: list[int]) -> Callable[[list[Value]], Sequence[Value]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1 or None) if slots else slice(0))


def _either(call: Call, instead: Call) -> Call:
    return lambda *args: instead(*args) if (result := call(*args)) is NotImplemented else result


def _several(call: Call, is_native: bool) -> Call:
    """For an op of which several results are read. A native kernel that gives only the first then counts as none."""

    def checked(*args: Value) -> Any:
        results = call(*args)
        return results if type(results) is tuple else NotImplemented if is_native else (results,)

    return checked


def _store(site: Site, result: Any, slots: list[Value]) -> None:
    results = result if type(result) is tuple else (result,)
    if len(results) < len(site.results):
        raise GraphrtError(f"It lists {len(site.op.outputs)} results, but its kernel gave {len(results)}.")
    for slot, value in zip(site.results, results, strict=False):
        if slot != _UNUSED:
            slots[slot] = as_result(value)


def _frozen(value: Value) -> Value:
    for array in value if isinstance(value, list) else [value]:
        if array is not None:
            array.setflags(False)
    return value


def _named(op: Op, args: Sequence[Value], error: Exception) -> GraphrtError:
    """A fused op's parts, and a jitted kernel, have named themselves already."""
    if isinstance(error, GraphrtError) and (op.kind == "_fused" or str(error).startswith(op.label)):
        return GraphrtError(str(error))
    return failure(op, args, error)
