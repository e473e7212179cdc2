"""Branches and loops.

A known condition picks its branch while tracing, and a loop of fixed length and shapes becomes `lax.scan`. For the
rest `run` drives the sub-programs from the host, so shapes may differ between branches and steps. The caller's
transforms have no host: there the rest becomes `lax.cond` or a while loop, or is unrolled.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Output, Program
from graphrt.ir.facts import Fact, either
from graphrt.ir.inference import Inner
from graphrt.ir.schema import has_effects
from graphrt.ir.sizes import Size, Symbol
from graphrt.ir.strings import holds_text
from graphrt.kernels.arrays import ON_NUMPY, jax, xp
from graphrt.kernels.base import Array, Context, NeedsValue, Value
from graphrt.kernels.checks import report, with_checks
from graphrt.kernels.flow.reversible import reversible_while
from graphrt.kernels.operands import dtype_for, on_device
from graphrt.kernels.table import op

_TRUE = np.broadcast_to(True, ())


def _if_type(inner: Inner, condition: Fact, *args: Fact) -> list[Fact]:
    then, otherwise = inner.call("then", args), inner.call("otherwise", args)
    if type(condition.single) in (bool, int):
        return then if condition.single else otherwise
    return list(map(either, then, otherwise))


@op(passes_on=lambda: 1, types=_if_type)
def if_(ctx: Context, condition: Array, *args: Value, then: Program, otherwise: Program) -> tuple[Value, ...]:
    """Run one of two programs on `args`."""
    if (known := ctx.known(condition)) is not None:
        return tuple(ctx.call(then if known.item() else otherwise, args))
    if ctx.mode == "segment":
        raise NeedsValue("The branch depends on data.")
    branches = [lambda branch=branch: on_device(ctx.call(branch, args)) for branch in (then, otherwise)]
    _require_same_types(jax.eval_shape(branches[0]), jax.eval_shape(branches[1]), "The branches give different shapes")
    return tuple(jax.lax.cond(condition.reshape(()).astype(bool), *branches))


def _loop_type(
    inner: Inner, count: Fact | None, condition: Fact | None, *args: Fact, body: Program, carried: int
) -> list[Fact]:
    state, more = inner.repeat([Fact("int64", ()), Fact("bool", ())], args[:carried], args[carried:], skipped=1)
    limit, starts = count and count.single, condition is None or condition.single is True
    has_steps = starts and (count is None or (type(limit) is int and limit > 0))
    steps = limit if condition is None and (has_steps or (type(limit) is Symbol and limit.natural)) else None
    return state + _stacked_types(more, body.outputs[carried + 1 :], steps, has_steps)


def _stacked_types(rows: list[Fact], declared: Sequence[Output], steps: Size, has_steps: bool) -> list[Fact]:
    """Without a step, a result has the body's declared type, with 0 for each dynamic dim."""
    facts = []
    for row, (_, _, type_) in zip(rows, declared, strict=True):
        fact = Fact(row.dtype, None if row.shape is None else (steps, *row.shape))
        empty = Fact(type_.dtype or "float32", (steps, *(n if isinstance(n, int) else 0 for n in type_.shape or ())))
        facts.append(fact if has_steps else either(fact, empty))
    return facts


@op(passes_on=lambda *, carried: 2 + carried, types=_loop_type)
def loop(
    ctx: Context, count: Array | None = None, condition: Array | None = None, *args: Value, body: Program, carried: int
) -> tuple[Value, ...]:
    """Repeat `body` at most `count` times, while the condition holds. Either limit may be omitted.

    The first `carried` of `args` are the state. The body maps (step, condition, *args) to (condition, *state, *more).
    The result is the last state, then each of `more` stacked over the steps.
    """
    if count is None and condition is None:
        raise GraphrtError("A loop without a count and without a condition never ends.")
    state, captures = list(args[:carried]), list(args[carried:])

    def step(i: Any, state: list[Value], captures: list[Value] = captures) -> tuple[Any, list[Value], list[Value]]:
        keep_going, *results = ctx.call(body, [i, _TRUE, *state, *captures], i)
        return _TRUE if condition is None else keep_going, results[:carried], results[carried:]

    def holds(value: Any) -> bool:
        if (known := ctx.known(value)) is None:
            raise NeedsValue("The number of steps depends on data.")
        return bool(known.item())

    def scanned() -> tuple[Value, ...]:
        def fixed_step(i: Any, state: list[Value], _: Any) -> tuple[list[Value], list[Value]]:
            keep_going, state, more = step(i, state)
            if not holds(keep_going):
                raise NeedsValue("The loop ends early.")
            return state, more

        if count is None or not (condition is None or holds(condition)):
            raise NeedsValue("The number of steps is not fixed.")
        steps = _known_count(ctx, count)
        try:
            return _scan(fixed_step, state, [], steps)
        except GraphrtError:
            if steps:
                raise
            return stepwise()  # The body was traced only for its shapes, and need not fit empty data.

    def as_while() -> tuple[Value, ...]:
        if len(body.outputs) > carried + 1:
            raise NeedsValue("The length of the stacked results depends on data.")

        def while_step(i: Array, state: list[Value], captures: list[Value]) -> tuple[Array, list[Value]]:
            keep_going, new_state, _ = step(i, state, captures)
            keep_going, new_state = on_device([keep_going, new_state])
            _require_same_types(state, new_state, "The loop's state changes shape")
            return keep_going.reshape(()).astype(bool), new_state

        most = np.iinfo(dtype_for("int64")).max
        steps = most if count is None else count if isinstance(count, jax.Array) else min(count.item(), most)
        first = xp.asarray(True if condition is None else condition).reshape(()).astype(bool)
        return tuple(reversible_while(while_step, xp.asarray(steps).reshape(()), first, on_device(state), captures))

    def stepwise() -> tuple[Value, ...]:
        keep_going, current, rows = _TRUE if condition is None else condition, state, []
        for i in itertools.count() if count is None else range(_known_count(ctx, count)):
            if not holds(keep_going):
                break
            keep_going, current, more = step(np.array(i, np.int64), current)
            if more:
                rows.append(more)
        return (*current, *_stacked(rows, body.outputs[carried + 1 :]))

    return _first_that_works(
        {"host": [stepwise], "segment": [scanned], "apply": [scanned, as_while, stepwise]}[ctx.mode]
    )


def _scan_type(inner: Inner, *args: Fact, body: Program, carried: int, scanned: int) -> list[Fact]:
    rows = [Fact(x.dtype, x.shape and x.shape[1:]) for x in args[carried : carried + scanned]]
    state, more = inner.repeat([], args[:carried], [*rows, *args[carried + scanned :]], skipped=0)
    steps = args[carried].dim(0)
    return state + _stacked_types(more, body.outputs[carried:], steps, type(steps) is int and steps > 0)


@op(passes_on=lambda *, carried, scanned: carried + scanned, types=_scan_type)
def scan(ctx: Context, *args: Value, body: Program, carried: int, scanned: int) -> tuple[Value, ...]:
    """Run `body` once per row of the `scanned` tensors that follow the `carried` state in `args`.

    The body maps (*state, *rows, *other args) to (*state, *more). The result is as that of `loop`.
    """
    state, tensors = list(args[:carried]), list(args[carried : carried + scanned])
    lengths = {tensor.shape[0] for tensor in tensors}
    if len(lengths) != 1:
        raise GraphrtError(f"The scanned tensors must have one length, but have {sorted(lengths)}.")
    (length,) = lengths

    def step(i: Any, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = ctx.call(body, [*state, *rows, *args[carried + scanned :]], i)
        return results[:carried], results[carried:]

    def compiled() -> tuple[Value, ...]:
        return _scan(step, state, on_device(tensors), length)

    def stepwise() -> tuple[Value, ...]:
        if not length and ON_NUMPY.get() and _is_harmless(body):  # One step on zeros shows the results' shapes.
            with contextlib.suppress(GraphrtError):
                _, more = step(0, state, [np.zeros(tensor.shape[1:], tensor.dtype) for tensor in tensors])
                return (*state, *(np.empty((0, *row.shape), row.dtype) for row in more))
        current, rows = state, []
        for i in range(length):
            current, more = step(i, current, [tensor[i, ...] for tensor in tensors])
            rows.append(more)
        return (*current, *_stacked(rows, body.outputs[carried:]))

    return _first_that_works({"host": [stepwise], "segment": [compiled], "apply": [compiled, stepwise]}[ctx.mode])


def _first_that_works(ways: Sequence[Callable[[], tuple[Value, ...]]]) -> tuple[Value, ...]:
    for way in ways[:-1]:
        try:
            return way()
        except NeedsValue:
            continue
    return ways[-1]()


def _is_harmless(program: Program) -> bool:
    """Whether it can be tried on any data: it touches no file, and it ends."""
    return not any(op.kind == "loop" or has_effects(op) for op in program.walk())


def _known_count(ctx: Context, count: Array) -> int:
    if (known := ctx.known(count)) is None:
        raise NeedsValue("The number of steps depends on data.")
    return max(int(known.item()), 0)


def _scan(step: Callable[..., Any], state: list[Value], tensors: list[Array], length: int) -> tuple[Value, ...]:
    def body(carry: tuple[Array, list[Value]], rows: list[Array]) -> Any:
        i, state = carry
        results, code = with_checks(step)(i, state, rows)
        new_state, more = on_device(results)
        _require_same_types(state, new_state, "The loop's state changes shape")
        return (i + 1, new_state), (more, code)

    first = xp.zeros((), dtype_for("int64"))
    (_, state), (stacked, codes) = jax.lax.scan(body, (first, on_device(state)), tensors, length)
    report(codes)
    return (*state, *stacked)


def _stacked(rows: list[list[Value]], declared: Sequence[Output]) -> list[Value]:
    if rows:
        columns = zip(*rows, strict=True)
        return [np.stack(column) if holds_text(column[0]) else xp.stack(on_device(column)) for column in columns]
    shapes = [[n if isinstance(n, int) else 0 for n in output.type.shape or ()] for output in declared]
    dtypes = [DTYPES[output.type.dtype or "float32"] for output in declared]
    empty = [np.zeros((0, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    return [x if holds_text(x) else on_device(x) for x in empty]


def _require_same_types(first: Any, second: Any, problem: str) -> None:
    first, second = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", values) for values in (first, second))
    if first != second:
        raise NeedsValue(f"{problem}: {first} and {second}.")
