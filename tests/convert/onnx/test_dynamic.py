"""Control flow, sequences, and shapes that depend on data."""

import jax
import numpy as np
import pytest

import graphrt
from tests.convert.onnx.graphs import assert_runs_as_onnxruntime, assert_same, normal, onnxruntime_outputs, parsed

LOOP_OVER_HITS = """
    hits = Greater (x, zero)
    picked = Compress (x, hits)
    count = Size (picked)
    y, rows = Loop (count, "", zero) <
        body = body (int64 i, bool go, float total) => (bool more, float next, float row) {
        more = Identity (go)
        row = Gather (picked, i)
        next = Add (total, row)
    }>"""
DECIDED_BY_DATA = {
    "nonzero": "hits = Relu (x)  at = NonZero (hits)  y = Gather (x, at)",
    "nonzero ": "hits = Greater (x, zero)  y = Compress (x, hits)",
    "unique": "big = Max (x, zero)  y = Unique (big)",
    "range": "top = ReduceMax <keepdims = 0> (x)  steps = Range (zero, top, one)  y = Mul (steps, top)",
    "top_k": "hits = Greater (x, zero)  n = Cast <to = 7> (hits)  k = ReduceSum (n)  y, at = TopK (x, k)",
    "if": """total = ReduceSum (x)  c = Greater (total, zero)
        y = If (c) <then_branch = a () => (twice) { twice = Concat <axis = 0> (x, x) },
                    else_branch = b () => (square) { square = Mul (x, x) }>""",
    "loop": """top = ReduceMax <keepdims = 0> (x)  first = Greater (top, zero)
        last, y = Loop ("", first, top) <body = body (int64 i, bool go, float v) => (bool more, float next, float row) {
            next = Sub (v, one)  more = Greater (next, zero)  row = Mul (v, v)
        }>""",
    "nonzero  ": LOOP_OVER_HITS,
}
FEEDS = [{"x": np.array(x, np.float32)} for x in ([2.5, -1, 0.7], [-3, 1.2, -0.5], [-1, -2, -3], [4.5, 3.3])]


def with_numbers(nodes):
    return parsed(f"g (float[n] x) => (y) <float zero = {{0}}, float one = {{1}}> {{ {nodes} }}")


@pytest.mark.parametrize(("kind", "nodes"), DECIDED_BY_DATA.items(), ids=list(DECIDED_BY_DATA))
def test_a_shape_that_depends_on_data_runs_and_has_a_gradient_but_no_jit(kind, nodes):
    source = with_numbers(nodes)
    model = assert_runs_as_onnxruntime(source, *FEEDS)
    for feed in FEEDS[:3]:
        cotangent = normal(*model.run(feed)["y"].shape)
        got = graphrt.run_program_grad(model.program, feed, model.params, {"y": cotangent})["x"]
        for slope, nudge in zip(got, np.eye(3, dtype=np.float32) / 128, strict=True):
            high, low = (onnxruntime_outputs(source, {"x": feed["x"] + sign * nudge})[0] for sign in (1, -1))
            assert slope == pytest.approx(((high - low) * cotangent).sum() * 64, abs=1e-3)
    with pytest.raises(graphrt.GraphrtError, match=f"{kind.strip()} op"):
        jax.jit(model.apply)(model.params, FEEDS[0])


CONTROL = {
    "a state that grows": """count = Size (x)
        y = Loop (count, "", x) <body = body (int64 i, bool go, v) => (bool more, next) {
            more = Identity (go)  next = Concat <axis = 0> (v, x)
        }>""",
    "a slice at each step": """count = Size (x)  axes = Constant <value_ints = [0]> ()
        y = Loop (count, "") <body = body (int64 i, bool go) => (bool more, row) {
            more = Identity (go)  start = Unsqueeze (i, axes)  end = Shape (x)
            rest = Slice (x, start, end)  row = ReduceSum (rest)
        }>""",
    "a sequence that is filled": """count = Size (x)  none = SequenceEmpty ()
        items = Loop (count, "", none) <body = body (int64 i, bool go, seq(float) s) => (bool more, seq(float) next) {
            more = Identity (go)  item = Gather (x, i)  next = SequenceInsert (s, item)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (items)""",
    "a while loop as torch writes it": """most = Constant <value_int = 9223372036854775807> ()
        first = Less (zero, one)  limit = Constant <value_float = 50.0> ()
        y = Loop (most, first, x) <body = body (int64 i, bool go, v) => (bool more, next) {
            next = Add (v, v)  size = ReduceL1 <keepdims = 0> (next)  more = Less (size, limit)
        }>""",
    "a branch in a loop, reading two levels up": """count = Size (x)
        y = Loop (count, "", x) <body = body (int64 i, bool go, v) => (bool more, next) {
            more = Identity (go)  item = Gather (x, i)  c = Less (item, zero)
            next = If (c) <then_branch = a () => (t) { t = Mul (v, x) }, else_branch = b () => (t) { t = Add (v, one) }>
        }>""",
    "a branch on a shape, whose other side would fail": """size = Size (x)  two = Constant <value_int = 2> ()
        c = Equal (size, two)
        y = If (c) <then_branch = a () => (t) <int64[2] dims = {2, 1}> { t = Reshape (x, dims) },
                    else_branch = b () => (t) { t = Identity (x) }>""",
    "a backward scan": """last, y = Scan (zero, x) <
        num_scan_inputs = 1, scan_input_directions = [1], scan_output_directions = [1],
        body = body (total, item) => (next, row) { next = Add (total, item)  row = Mul (next, item) }>""",
    "a mapped sequence": """items = SplitToSequence (x)
        mapped = SequenceMap (items, x) <
            body = body (float[1] item, float[n] all) => (float[n] t) { t = Mul (item, all) }>
        fewer = SequenceErase (mapped)  y = ConcatFromSequence <axis = 0> (fewer)""",
}


@pytest.mark.parametrize("nodes", CONTROL.values(), ids=list(CONTROL))
def test_control_flow_gives_what_onnxruntime_does_also_under_the_callers_jit(nodes):
    source = with_numbers(nodes)
    model = assert_runs_as_onnxruntime(source, FEEDS[0], FEEDS[3])
    assert_same([np.asarray(jax.jit(model.apply)(model.params, FEEDS[0])["y"])], onnxruntime_outputs(source, FEEDS[0]))


def test_a_loop_without_steps_does_not_run_its_body():
    source = with_numbers(LOOP_OVER_HITS.replace("y, rows", "total_, y"))
    assert assert_runs_as_onnxruntime(source, FEEDS[2]).run(FEEDS[2])["y"].shape == (0,)


def test_sequences_are_lists_and_an_empty_optional_is_none():
    source = parsed("""g (seq(float[?]) items, optional(float[2]) extra) => (seq(float) y) {
        given = OptionalHasElement (extra)
        y = If (given) <
            then_branch = a () => (seq(float) t) { last = OptionalGetElement (extra) t = SequenceInsert (items, last) },
            else_branch = b () => (seq(float) t) { t = SequenceErase (items) }>
    }""")
    items = [normal(1), normal(3)]
    assert_runs_as_onnxruntime(source, {"items": items, "extra": normal(2)}, {"items": items, "extra": None})


def test_kept_boxes_carry_the_gradient():
    source = parsed("""g (float[1, n, 4] boxes, float[1, 1, n] scores) => (y)
    <int64[1] most = {10}, float[1] overlap = {0.5}, int64 last = {2}> {
        kept = NonMaxSuppression (boxes, scores, most, overlap)
        at = Gather <axis = 1> (kept, last)
        y = Gather <axis = 2> (scores, at)
    }""")
    boxes = np.array([[[0, 0, 1, 1], [0, 0, 1, 1.1], [2, 2, 3, 3]]], np.float32)
    feed = {"boxes": boxes, "scores": np.array([[[0.5, 0.9, 0.7]]], np.float32)}
    model = assert_runs_as_onnxruntime(source, feed)
    assert graphrt.run_program_grad(model.program, feed, model.params, {"y": [[[2, 3]]]})["scores"].tolist() == [
        [[0, 2, 3]]
    ]
    with pytest.raises(graphrt.GraphrtError, match="op 'kept'"):
        jax.jit(model.apply)(model.params, feed)
