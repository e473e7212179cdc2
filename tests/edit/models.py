"""Small ONNX models for the edits' tests."""

import numpy as np

import graphrt
from tests.convert.onnx.graphs import parsed


def normal(*shape, seed=0):
    """The same numbers, whichever tests ran before."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def run(model, **inputs):
    """The only output."""
    (result,) = model.run(inputs).values()
    return result


def close(got, want, share=1e-5):
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= share * np.abs(want).max()


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def kinds(model):
    return {op.kind for op in model.program.walk()}


def perceptron():
    text = """g (float[n, 6] x) => (float[n, 4] y) {
        sums = Gemm <transB=1> (x, w1, b1)
        hidden = Relu(sums)
        scores = Gemm <transB=1> (hidden, w2, b2)
        y = Softmax(scores)
    }"""
    return parsed(text, w1=normal(16, 6), b1=normal(16), w2=normal(4, 16) / 4, b2=normal(4))


def convnet():
    text = """g (float[n, 3, 8, 8] x) => (float[n, 5] y) {
        c1 = Conv <pads=[1, 1, 1, 1]> (x, w1, b1)
        r1 = Relu(c1)
        c2 = Conv <pads=[1, 1, 1, 1]> (r1, w2, b2)
        low = Constant <value=float {0}> ()
        high = Constant <value=float {6}> ()
        r2 = Clip(c2, low, high)
        sum = Add(r1, r2)
        pooled = MaxPool <kernel_shape=[2, 2], strides=[2, 2]> (sum)
        flat = Reshape(pooled, shape)
        hidden = Gemm <transB=1> (flat, w3, b3)
        y = MatMul(hidden, w4)
    }"""
    stored = {"w1": normal(8, 3, 3, 3) / 4, "b1": normal(8), "w2": normal(8, 8, 3, 3) / 2, "b2": normal(8, seed=1)}
    stored |= {"w3": normal(40, 128) / 10, "b3": normal(40), "w4": normal(40, 5), "shape": np.array([-1, 128])}
    return parsed(text, **stored)


def tied_language_model():
    text = """g (int64[n, t] ids) => (float[n, t, 20] y) {
        embedded = Gather(table, ids)
        mixed = MatMul(embedded, w)
        hidden = Tanh(mixed)
        columns = Transpose <perm=[1, 0]> (table)
        y = MatMul(hidden, columns)
    }"""
    return parsed(text, table=normal(20, 32), w=normal(32, 32) / 6)


def labelled(proto, **options):
    model = graphrt.load(proto, **options)
    model.metadata.update(labels='["a", "b", "c", "d"]', author="someone")
    return model
