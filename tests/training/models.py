"""Small models and tasks for the training tests."""

import jax.numpy as jnp
import numpy as np
import optax

import graphrt


def linear(dtype="float32", device=None):
    """y = x @ w + b, from zeros."""
    b = graphrt.Builder()
    x = b.input("x", ["batch", 3], dtype)
    b.output("y", b.op("add", b.op("matmul", x, b.param("w", [3, 2], dtype)), b.param("b", [2], dtype)))
    return graphrt.Model(b.build(), {"w": np.zeros((3, 2), dtype), "b": np.zeros(2, dtype)}, device)


def classifier(device=None):
    """Embeddings of 10 tokens -> "features" -> "logits" -> the probabilities of 2 classes."""
    b = graphrt.Builder()
    rows = b.op("gather", b.param("body.table", [10, 3], "float32"), b.input("ids", ["batch"], "int64"))
    rows = b.op("sub", rows, b.param("body.mean", [3], "float32", trainable=False))
    features = b.op("tanh", b.op("matmul", rows, b.param("body.w[0]", [3, 4], "float32")), name="features")
    b.output("p", b.op("softmax", b.op("matmul", features, b.param("head.w", [4, 2], "float32"), name="logits")))
    program, rng = b.build(), np.random.default_rng(0)
    return graphrt.Model(program, {n: rng.normal(size=t.shape).astype("float32") for n, t, _ in program.params}, device)


def line_batch(step, size=8):
    x = np.random.default_rng(step).normal(size=(size, 3)).astype("float32")
    return {"x": x}, x @ np.array([[1, -2], [0.5, 0], [0, 3]], "float32") + 1


def token_batch(step=0):
    ids = np.random.default_rng(step).permutation(10)
    return {"ids": ids}, ids % 2


def squared_error(outputs, targets):
    return jnp.mean((outputs["y"] - targets) ** 2)


def cross_entropy(outputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(outputs["logits"], labels).mean()
