"""Each fact that an op states holds for its body, on the operands of the op's rows in sweep/."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import graphrt
from graphrt.errors import GraphrtError
from graphrt.ir import Op, is_float, is_integer
from graphrt.ir.facts import fact_of
from graphrt.ir.lanes import apart, lanes_of
from graphrt.ir.schema import SIGNATURES, attributes_of, continuous_in, every_signature, first_passed_on, moved, picked
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.elementwise.arithmetic import aligned
from graphrt.kernels.table import KERNELS, Key
from tests.kernels.sweep.rows import between, normal, row
from tests.kernels.test_sweep import FAMILIES, awkward, program_of, rows_of
from tests.passes.checked_run import CheckedRun

rng = np.random.default_rng(0)
EDGES = np.array([0, 1, -1, 0.5, -0.5, 2, -3, np.pi / 2, 100, -100], np.float32)


class Case:
    """One call of an op's body."""

    def __init__(self, row):
        self.kind, self.args = row.kind, list(map(awkward, row.operands))
        self.op = Op(row.kind, ["" if x is None else f"x{at}" for at, x in enumerate(self.args)], (), row.attrs)
        self.attrs = attributes_of(self.op)

    @property
    def signature(self):
        return SIGNATURES[self.kind]

    @property
    def arrays(self):
        return [at for at in self.signature.places(True, len(self.args)) if self.args[at] is not None]

    def run(self, changed=None, **attrs):
        args = [(changed or {}).get(at, x) for at, x in enumerate(self.args)]
        with on_numpy():
            results = KERNELS[self.kind][Key()]([CheckedRun] * self.signature.context + args, self.attrs | attrs)
        return [np.asarray(y) for y in (results if isinstance(results, tuple) else [results])]

    def mapped(self, function, places, **attrs):
        return self.run({at: function(self.args[at]) for at in places}, **attrs)


@functools.cache
def all_rows():
    x, lengths = normal(2, 3, 4, 5), np.array([2, 4])
    more = [  # For the facts that the sweep's operands do not reach.
        row("pad", x, [0, 0, 1, 1] * 2, want=()),
        row("pad", x, [0, 0, 1, 1] * 2, np.array(3, np.float32), want=()),
        row("batch_norm", x, *(between(1, 2, 3) for _ in range(4)), want=()),
        row("standardize", x, axes=(1, -1), want=()),
        row("reverse_prefix", x, lengths, time_axis=2, want=()),
    ]
    rows = [item for family, sizes in FAMILIES.items() for item in rows_of(family, sizes[2 * (len(sizes) > 3)])]
    for item in (item for item in rows if item.kind in ("count_ngrams", "count_terms")):
        more.append(item._replace(operands=(item.operands[0][None], *item.operands[1:]), results=()))
    return rows + more


def cases(states):
    found = [Case(item) for item in all_rows() if states(SIGNATURES[item.kind])]
    stated = {kind for kind, item in every_signature().items() if states(item) and item.builtin and kind[0] != "_"}
    assert {case.kind for case in found} == stated != set()
    return found


def close(a, b, tolerance=1e-4):
    if a.dtype.kind not in "fc":
        return a.shape == b.shape and a.tobytes() == b.tobytes() or np.array_equal(a, b)
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance, equal_nan=True)


def elementwise(case):
    """Shuffling the broadcast operands shuffles the result."""
    operands, (y,) = [case.args[at] for at in case.arrays], case.run()
    plain = {"axis": -1} if "axis" in case.attrs else {}
    operands = aligned(*operands, case.attrs["axis"]) if plain else operands
    order = rng.permutation(y.size)
    shuffled = {at: np.broadcast_to(x, y.shape).ravel()[order] for at, x in zip(case.arrays, operands, strict=True)}
    return close(case.run(shuffled, **plain)[0], y.ravel()[order])


def reshapes(case):
    return close(case.run()[0].ravel(), case.args[0].ravel(), 0)


def shows(case):
    """Only a small result may be a copy."""
    (y,) = case.run()
    return moved(case.op) == [0] and (np.may_share_memory(y, case.args[0]) or y.size <= 1024)


def _commutes(case, places, function, count=None):
    pairs = zip(case.run()[:count], case.mapped(function, places), strict=False)
    return not places or all(close(function(y), z) for y, z in pairs)


def moves(case):
    return _commutes(
        case,
        moved(case.op),
        lambda x: np.array(x * 2, object) if x.dtype == object else np.cos(3 * x.astype(np.float32)),
    )


def picks(case):
    return _commutes(case, picked(case.op), lambda x: np.arcsinh(x.astype(np.float64)) - 5, 1)


def continuous(case):
    """Jumps and poles lie at round numbers and at ties, so the operands are such."""
    places = [at for at in continuous_in(case.op) if case.args[at].dtype == np.float32]
    rounded = {at: rng.integers(-4, 5, case.args[at].shape).astype(np.float32) / 2 for at in places}
    nudged = {at: (x + rng.uniform(-1e-5, 1e-5, x.shape)).astype(np.float32) for at, x in rounded.items()}
    return close(case.run(rounded)[0], case.run(nudged)[0], 2e-3)


def singular(case):
    if case.args[0].dtype != np.float32:
        return True
    grid = dict(zip(case.arrays, np.meshgrid(*[EDGES] * len(case.arrays)), strict=True))
    with np.errstate(all="ignore"):
        steps = [case.run({at: x + np.float32(step) for at, x in grid.items()})[0] for step in (0, 1e-5)]
        return not (abs(steps[1] - steps[0]) < 1e-3).all()


def stepwise(case):
    """Away from ties and round numbers, a small step of the operands changes nothing."""
    drawn = {at: rng.standard_normal(case.args[at].shape, np.float32) for at in case.arrays}
    drawn = {at: x for at, x in drawn.items() if case.args[at].dtype == np.float32}
    nudged = {at: x * np.float32(1.00001) for at, x in drawn.items()}
    return np.mean(case.run(nudged)[0] == case.run(drawn)[0]) > 0.95


def bounds(case):
    (low, high), x = case.signature.bounds, case.args[0]
    results = [case.run({0: x * factor})[0] for factor in (1, -50, 50)] if x.dtype == np.float32 else []
    return not any(((y < low) | (y > high)).any() for y in results)


def reduces(case):
    """Other axes stay, in their places."""
    x, axes = (*case.args, None)[:2]
    listed = range(x.ndim) if axes is None or (not axes.size and case.attrs["empty_axes"] == "all") else axes % x.ndim
    others = tuple(axis for axis in range(x.ndim) if axis not in listed)
    (kept,), (dropped,) = case.run(keepdims=True), case.run(keepdims=False)
    flipped = case.run({0: np.flip(x, others)}, keepdims=True)[0]
    return close(kept.squeeze(tuple(listed)), dropped) and close(np.flip(kept, others), flipped)


def _first(case):
    return case.args[0] if case.attrs["layout"] == "nchw" else np.moveaxis(case.args[0], -1, 1)


def spatial(case):
    last = case.run({0: np.moveaxis(_first(case), 1, -1)}, layout="nhwc")[0]
    return close(np.moveaxis(last, -1, 1), case.run({0: _first(case)}, layout="nchw")[0])


def pools(case):
    y, turned = (case.run({0: x}, layout="nchw")[0] for x in (_first(case), np.roll(_first(case), 1, 1)))
    return case.signature.spatial and case.arrays == [0] and close(np.roll(y, 1, 1), turned)


def product(case):
    """Equal steps of either operand make equal steps of the result."""
    for at in case.arrays[:2]:
        x = case.args[at] // 4 if is_integer(case.args[at].dtype) else case.args[at]
        a, b, c = (case.run({at: x + step})[0].astype(np.complex128) for step in range(3))
        if not np.allclose(b - a, c - b, 0, 1e-4 * abs(c).max()):
            return False
    return True


def quantized(case):
    return any(x is not None and x.dtype.itemsize <= 2 for x in (*case.args, *case.run()))


def converts(case):
    """A cast also keeps the numbers that every dtype holds."""
    x, y = case.args[0], case.run()[0]
    if not case.arrays:
        return case.run({0: x.astype(np.float16)})[0] != y
    if case.signature.casts and "O" not in (x.dtype.kind, y.dtype.kind):
        return (case.run({0: np.ones_like(x)})[0] == 1).all()
    return case.signature.casts or x.dtype != y.dtype


def mixes_floats(case):
    others = [at for at in case.arrays[1:] if is_float(case.args[at].dtype)]
    y, mixed = case.run()[0], case.mapped(lambda x: x.astype(np.float64), others)[0]
    return mixed.dtype == y.dtype and close(mixed, y)


def _facts(case):
    return [fact_of(x, "static") for x in case.args]


def _other(x, axis):
    """Another sample, which is valid wherever `x` is."""
    return x * np.float32(0.5) if x.dtype == np.float32 else np.flip(x, axis)


def batch(case):
    """Samples that are joined along a lane give their results joined."""
    for lane in lanes_of(case.op, _facts(case)):
        sizes = {at: case.args[at].shape[axis] for at, axis in lane.operands.items()}
        own = {at: axis for at, axis in lane.operands.items() if at not in lane.stretches or sizes[at] > 1}
        own = own if max(sizes.values()) > 1 else lane.operands
        second = {at: _other(case.args[at], axis) for at, axis in own.items()}
        joined = {at: np.concatenate([case.args[at], x], own[at]) for at, x in second.items()}
        if lane.restates:
            at, element = lane.restates
            joined[at] = case.args[at] * (1 + (np.arange(case.args[at].size) == element))
        for index, (*parts, y) in enumerate(zip(case.run(), case.run(second), case.run(joined), strict=True)):
            if not close(np.concatenate(parts, lane.result(index)), y):
                return False
    return True


def stacked(case):
    b, second = graphrt.Builder(), {at: _other(case.args[at], None) for at in case.arrays}
    args = [np.stack([x, second[at]]) if at in second else x for at, x in enumerate(case.args)]
    names = [None if x is None else b.constant(x) for x in args]
    b.output("y", case.signature.ask(case.signature.stacked, _facts(case), case.attrs, b, names))
    return close(CheckedRun(b.build(), {}).results[0], np.stack([case.run()[0], case.run(second)[0]]))


CHECKS = [
    batch,
    stacked,
    elementwise,
    reshapes,
    moves,
    picks,
    continuous,
    singular,
    bounds,
    reduces,
    spatial,
    pools,
    product,
]
CHECKS += [shows, stepwise, quantized, converts, mixes_floats]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_fact_holds_wherever_it_is_stated(check):
    found = cases(lambda item: getattr(item, check.__name__) or (check is batch and item.elementwise))
    assert check is not batch or {case.kind for case in found if lanes_of(case.op, _facts(case))} == {
        case.kind for case in found
    }
    assert not [(case.kind, dict(case.op.attrs)) for case in found if not check(case)]


@pytest.mark.parametrize(
    ("check", "kind", "claim"),
    [
        *[(elementwise, "flip", True), (reshapes, "transpose", True), (moves, "max_pool", True)],
        *[(picks, "avg_pool", True), (continuous, "floor", True), (continuous, "sqrt", True), (singular, "tanh", True)],
        *[
            (bounds, "gelu", (0, np.inf)),
            (pools, "lrn", True),
            (product, "maximum", True),
            (quantized, "relu", True),
            (stepwise, "relu", True),
            (shows, "neg", True),
        ],
        *[(converts, "relu", True), (mixes_floats, "matmul", True), (batch, "softmax", lambda x: apart(x))],
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_false_fact_is_noticed(check, kind, claim, monkeypatch):
    claims = {check.__name__: claim} | ({"elementwise": False} if check is converts else {})
    monkeypatch.setitem(SIGNATURES, kind, replace(SIGNATURES[kind], **claims))
    with pytest.raises((AssertionError, GraphrtError, ValueError, IndexError)):
        assert all(check(Case(item)) for item in all_rows() if item.kind == kind)


def test_the_type_rules_hold():
    for item in all_rows():
        if item.results and not (SIGNATURES[item.kind].effects or SIGNATURES[item.kind].jax_only):
            program, inputs = program_of([item])
            fixed = (
                type_._replace(type=replace(type_.type, shape=inputs[type_.name].shape)) for type_ in program.inputs
            )
            for version in (program, replace(program, inputs=tuple(fixed))):
                CheckedRun(version, inputs)


def test_what_is_passed_on_reaches_the_sub_programs():
    seen = set()

    class Watching(CheckedRun):
        def call(self, program, args, step=0):
            op, operands = self.stack[-1][1], self.operands[-1]
            passed = operands[first_passed_on(op) :]
            assert all(a is b for a, b in zip(passed, args[len(args) - len(passed) :], strict=True))
            seen.add(op.kind)
            return super().call(program, args, step)

    for item in all_rows():
        if SIGNATURES[item.kind].passes_on:
            Watching(*program_of([item]))
    assert seen == {kind for kind, item in every_signature().items() if item.passes_on and kind[0] != "_"}
