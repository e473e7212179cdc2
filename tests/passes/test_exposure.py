"""Only inner layers may use a form of convolution that is not an ordinary sum."""

import numpy as np
import pytest

import graphrt
from graphrt.ir.claims import Claims
from graphrt.ir.graph import Graph
from graphrt.passes.exposure import inner_convolutions

TAILS = {
    "a product": (True, lambda b, c: b.op("conv", c, "w")),
    "a hard-swish and a pool": (
        True,
        lambda b, c: b.op(
            "matmul", b.op("global_pool", b.op("div", b.op("mul", c, b.op("relu", c)), 6.0), mode="avg"), "w"
        ),
    ),
    "its shape and a product": (True, lambda b, c: b.op("reshape", b.op("conv", c, "w"), b.op("shape", c))),
    "an output": (False, lambda b, c: b.op("relu", c)),
    "a residual that is an output": (False, lambda b, c: b.op("add", c, b.op("conv", c, "w"))),
    "a root": (False, lambda b, c: b.op("conv", b.op("sqrt", b.op("relu", c)), "w")),
    "a divisor": (False, lambda b, c: b.op("conv", b.op("div", "x", c), "w")),
    "a dividend": (False, lambda b, c: b.op("conv", b.op("div", c, "x"), "w")),
    "a cast": (False, lambda b, c: b.op("conv", b.op("cast", c, dtype="int32"), "w")),
    "a variance": (False, lambda b, c: b.op("conv", b.op("batch_norm", "x", "x", "x", "x", c), "w")),
}


def built(tail):
    b = graphrt.Builder()
    c = b.op("conv", b.input("x"), b.param("w", (16, 16, 3, 3), "float32"), pads=(1, 1, 1, 1), name="c")
    b.output("y", tail(b, c))
    return b.build()


@pytest.mark.parametrize("name", TAILS)
def test_what_follows_decides(name):
    inner, tail = TAILS[name]
    assert ("c" in inner_convolutions(Graph(built(tail)))) == inner


def test_a_users_kernel_shows_its_operands():
    assert "c" not in inner_convolutions(Graph(built(TAILS["a hard-swish and a pool"][1]), Claims.on("relu")))


def test_sums_of_zeros_stay_zero():
    x = (np.random.default_rng(0).random((1, 16, 32, 32)) < 0.003).astype(np.float32)
    counts = np.lib.stride_tricks.sliding_window_view(np.pad(x.sum(1)[0], 1), (3, 3)).sum((2, 3))
    program, params = built(lambda b, c: b.op("sqrt", c)), {"w": np.ones((16, 16, 3, 3), np.float32)}
    y = graphrt.run_program(program, {"x": x}, params)["y"]
    np.testing.assert_allclose(y[0, 5], np.sqrt(counts), rtol=1e-6)
