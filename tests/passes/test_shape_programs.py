"""Random shape arithmetic on inputs with dims of 0 and 1, where inference and folding go wrong most easily."""

import os
from dataclasses import replace

import numpy as np
import pytest

import graphrt
from graphrt.ir import Output
from tests.passes.checked_run import CheckedRun
from tests.passes.fusing import fuse

PROGRAMS = int(os.environ.get("GRAPHRT_RANDOM_PROGRAMS", 15))


def random_op(b, rng, tensors):
    def pick(*options):
        return options[rng.integers(len(options))]

    def size():
        n = b.op("unsqueeze", b.op("gather", b.op("shape", pick(*tensors)), pick(0, 1, -1)), [0])
        if rng.random() < 0.3:
            return b.op(pick("add", "sub", "mul", "div", "floor_div", "maximum"), n, size())
        return pick(n, n, n, b.constant([pick(-1, 0, 1, 2)]))

    def sizes(*counts):
        return b.op("concat", *(size() for _ in range(pick(*counts))))

    x, y, axis = pick(*tensors), pick(*tensors), pick(0, 1, -1)
    return pick(
        lambda: b.op("reshape", x, sizes(2, 3), allow_zero=pick(False, True)),
        lambda: b.op("reshape", x, b.op("concat", sizes(1, 2), [-1]), allow_zero=pick(False, True)),
        lambda: b.op("expand", x, sizes(1, 2, 3), keep_negative=pick(False, True)),
        lambda: b.op("concat", x, y, axis=axis),
        lambda: b.op(pick("add", "matmul"), x, y),
        lambda: b.op("slice", x, pick([0], size()), pick([2**63 - 1], size()), [axis], [pick(1, 1, 2, -1)]),
        lambda: b.op("pad", x, sizes(2), None, [axis]),
        lambda: b.op("tile", x, sizes(1, 2)),
        lambda: b.op("cast", b.op("range", pick([0], size()), size(), [1]), dtype="float32"),
        lambda: b.op("squeeze", x, pick(None, [axis]), strict=pick(False, True)),
        lambda: b.op("transpose", b.op("unsqueeze", x, [axis])),
        lambda: b.ops("split", x, axis=axis, count=2, outputs=2)[1],
    )()


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_inference_holds_and_folding_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    inputs = {name: rng.standard_normal(rng.choice([0, 1, 2, 2, 3], 3), np.float32) for name in "xy"}
    b, tensors, ops = graphrt.Builder(), list(inputs), ()
    for name, array in inputs.items():
        b.input(name, [n if rng.random() < 0.3 else "n" for n in array.shape], "float32")
    for _ in range(25):
        start = len(b.build().ops)
        name = random_op(b, rng, tensors)
        outputs = tuple(Output(value, value) for value in (*tensors, name))
        attempt = replace(b.build(), ops=ops + b.build().ops[start:], outputs=outputs)
        try:
            results = CheckedRun(attempt, inputs).results
        except (graphrt.GraphrtError, ValueError, IndexError, TypeError):
            continue  # The operands do not fit.
        if results[-1].size < 500:
            program, ops, expected = attempt, attempt.ops, results
            tensors.append(name)
    for found, wanted in zip(CheckedRun(fuse(program, direct=True), inputs).results, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize("kind", ["maximum", "minimum"])
def test_folding_keeps_a_nan(kind):
    b = graphrt.Builder()
    b.output("y", b.op(kind, np.float32([1, np.nan]), np.float32([np.nan, 1])))
    b.output("z", b.op(kind, np.float32(1), np.float32(np.nan)))
    assert all(np.isnan(y).all() for y in graphrt.run_program(b.build(), {}, executor="direct").values())
