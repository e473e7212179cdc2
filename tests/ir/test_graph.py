"""The graph keeps its readers, its order and its names right, whatever rules do to it."""

import random
from collections import Counter

import numpy as np
import pytest

import graphrt
from graphrt.ir.claims import Claims
from graphrt.ir.driver import rewrite
from graphrt.ir.graph import Graph


def double_negation(g, node):
    inner = g.producer(node.inputs[0], "neg")
    return inner and inner.inputs[0]


def negated(times):
    b = graphrt.Builder()
    y = b.input("x", [2], "float32")
    for _ in range(times):
        y = b.op("neg", y)
    b.output("y", b.op("exp", y, name="grown"))
    return b.build()


def kinds(program):
    return [op.kind for op in program.walk()]


def test_what_a_rule_leaves_unread_goes_and_a_replaced_value_keeps_its_name():
    def as_power(g, node):
        g.op("sin", node.inputs[0])
        return g.op("pow", np.float32(np.e), node.inputs[0])

    g = Graph(negated(3))
    assert (g.apply(double_negation, "neg"), g.apply(as_power, "exp")) == (1, 1)
    assert kinds(g.build()) == ["neg", "constant", "pow"]
    assert (g.outputs[0].value, str(g.type("grown"))) == ("grown", "float32[2]")


def test_an_op_that_a_users_kernel_could_receive_is_neither_seen_nor_added():
    def change(g):
        g.apply(double_negation, "neg")
        g.apply(lambda g, node: g.op("affine", g.op("expm1", *node.inputs), shift=1), "exp")

    assert kinds(rewrite(negated(2), change, Claims.on("neg", "expm1"))) == ["neg", "neg", "exp"]
    assert kinds(rewrite(negated(2), change, Claims([("neg", "int8", "any")]))) == ["expm1", "affine"]


def test_a_sub_program_knows_its_weights_and_its_types():
    b, seen = graphrt.Builder(), []
    w = b.op("abs", b.param("w", [5], "float64"))
    b.output("y", b.op("if", b.input("c", [], "bool"), w, then=negated(2), otherwise=negated(4)))

    def change(g):
        seen.append((g.inside, g.outputs[0].value in g.fixed, str(g.type(g.outputs[0].value))))
        g.apply(double_negation, "neg")

    assert kinds(rewrite(b.build(), change)) == ["abs", "if", "exp", "exp"]
    assert seen == [(("if",), True, "float64[5]")] * 2 + [((), False, "float64[5]")]


def test_an_op_with_effects_stays():
    b = graphrt.Builder()
    b.ops("save_combine", b.op("neg", b.op("neg", b.input("x"))), outputs=0, names=["x"], path="x.ckpt")
    assert kinds(rewrite(b.build(), lambda g: g.apply(double_negation, "neg"))) == ["save_combine"]


@pytest.mark.parametrize("seed", range(40))
def test_random_rules_that_keep_every_value(seed):
    """They use again values that have gone or been renamed, give up halfway, and replace some results of several."""
    rng, b = random.Random(seed), graphrt.Builder()
    values = [b.input("x", [2], "int64")]
    for _ in range(30):
        x, y = rng.choice(values), rng.choice(values)
        pair = b.ops("unstack", b.op("stack", x, y), outputs=2) if rng.random() < 0.3 else ()
        values += pair or [b.op(rng.choice(["add", "sub"]), x, y)]
    for index, value in enumerate(rng.sample(values, 4)):
        b.output(f"y{index}", value)
    g = Graph(program := b.build())

    def rule(g, node):
        if node.kind == "stack":
            return None
        earlier, results = rng.choice(used), g.again(node)
        results = [name and g.op("sub", g.op("add", name, earlier), earlier) for name in results]
        used.extend(filter(None, [*results, *(node.inputs if node.kind != "unstack" else ())]))
        if node.kind == "unstack" and rng.random() < 0.5:
            return [name if rng.random() < 0.5 else "" for name in g.producer(node.inputs[0]).inputs]
        return results if rng.random() < 0.5 else None

    for _ in range(2):
        used = ["x"]
        g.apply(rule)
        reads = Counter(name for node in (*g.nodes, g.end) for name in node.inputs)
        assert {name: len(nodes) for name, nodes in g.readers.items() if nodes} == reads
        assert all(any(reads[name] for name in node.outputs) for node in g.nodes)
    found, expected = (
        graphrt.run_program(item, {"x": [1, 7]}, optimize=False, executor="direct") for item in (g.build(), program)
    )
    np.testing.assert_equal(found, expected)
