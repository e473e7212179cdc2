"""The manual's PyTorch wrapper, against the same network written in PyTorch."""

import re
from pathlib import Path

import numpy as np
import pytest

import graphrt

PAGE = Path(__file__).parents[1] / "docs" / "pytorch.md"


def test_gradients_flow_through_the_wrapper_to_the_layers_before_it():
    torch = pytest.importorskip("torch")
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], recipe := {})
    rng = np.random.default_rng(0)
    params = {"table": rng.normal(size=(5, 3)).astype("float32"), "w": rng.normal(size=(3, 2)).astype("float32")}
    b = graphrt.Builder()
    table, w = (b.param(name, value.shape, "float32") for name, value in params.items())
    tokens, x = b.input("tokens", ["n"], "int64"), b.input("x", ["n", 3], "float32")
    hidden = b.op("add", b.op("gather", table, tokens, axis=0), x)
    b.output("y", b.op("tanh", b.op("matmul", hidden, w)))
    b.output("unused", hidden)
    b.output("next", b.op("add", tokens, tokens))
    network = recipe["Graph"](graphrt.Model(b.build(), params))
    table, w = network.weights
    x, tokens = torch.tensor(rng.normal(size=(4, 3)).astype("float32"), requires_grad=True), torch.tensor([0, 3, 3, 1])

    for wanted in ([x, table, w], [x, w]):
        table.requires_grad_(len(wanted) == 3)
        got, want = network({"tokens": tokens, "x": x.sin()})["y"], ((table[tokens] + x.sin()) @ w).tanh()
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), wanted) for y in (got, want)))
        with torch.no_grad():
            w.mul_(0.5)  # As an optimiser does.
