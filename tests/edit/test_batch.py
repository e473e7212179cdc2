import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.edit import free_batch, quantize
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.edit.models import close, perceptron, run


def class_token(n):
    body = """joined = Concat <axis=1> (token, x)
        rows = Reshape(joined, flat)
        scores = MatMul(rows, w)
        y = Reshape(scores, s)"""
    return body, {"token": normal(1, 1, 8).repeat(n, 0), "w": normal(8, 3), "flat": [n * 5, 8], "s": [n, -1]}


def time_major_attention(n):
    body = """t = Transpose <perm=[1, 0, 2]> (x)
        split = Reshape(t, heads)
        q = Transpose <perm=[1, 0, 2]> (split)
        k = Transpose <perm=[1, 2, 0]> (split)
        scores = MatMul(q, k)
        weights = Softmax(scores)
        mixed = MatMul(weights, q)
        back = Transpose <perm=[1, 0, 2]> (mixed)
        rows = Reshape(back, flat)
        steps = Reshape(rows, whole)
        y = Transpose <perm=[1, 0, 2]> (steps)"""
    return body, {"heads": [4, n * 2, 4], "flat": [4 * n, 8], "whole": [4, n, 8]}


def first_state(n):
    body = """t = Transpose <perm=[1, 0, 2]> (x)
        steps, last = GRU <hidden_size=2> (t, w, r, "", "", state)
        y = Reshape(last, s)"""
    return body, {"w": normal(1, 6, 8), "r": normal(1, 6, 2), "state": normal(1, 1, 2).repeat(n, 1), "s": [n, 2]}


def resized(n):
    return 'big = Resize <mode="linear"> (x, "", "", sizes) \n y = Expand(big, s)', {
        "sizes": [n, 1, 16],
        "s": [n, 3, 16],
    }


def flat_lookup(n):
    indices = np.array([[31, 0, 7]]) + 32 * np.arange(n)[:, None]
    return "flat = Reshape(x, s) \n y = Gather(flat, indices)", {"s": [-1], "indices": indices}


def mean_over_all(n):
    return "mean = ReduceMean(x) \n y = Sub(x, mean)", {}


def softmax_over_the_batch(n):
    return "y = Softmax <axis=0> (x)", {}


def fixed(make, n, dim=None):
    body, stored = make(n)
    return parsed(f"g (float[{dim or n}, 4, 8] x) => (y) {{ {body} }}", **{k: np.array(v) for k, v in stored.items()})


@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("make", [class_token, time_major_attention, first_state, resized, flat_lookup])
def test_each_sample_gives_what_the_fixed_model_gave(make, n):
    proto, x = fixed(make, n), normal(6, 4, 8)
    want = np.concatenate([onnxruntime_outputs(proto, {"x": x[i : i + n]})[0] for i in range(0, 6, n)])
    free = free_batch(graphrt.load(proto))
    assert free.program.inputs[0].type.shape == ("batch", 4, 8)
    assert not any(op.subprograms for op in free.program.ops)
    for count in (1, 5):
        close(run(free, x=x[:count]), want[:count])


def test_an_op_that_would_mix_the_samples_runs_once_for_each():
    free, x = free_batch(graphrt.load(fixed(mean_over_all, 1))), normal(5, 4, 8)
    close(run(free, x=x), x - x.mean((1, 2), keepdims=True))


def test_a_dim_that_was_only_renamed():
    proto, x = fixed(class_token, 1, "n"), normal(2, 4, 8)
    close(run(free_batch(graphrt.load(proto)), x=x)[1:], onnxruntime_outputs(proto, {"x": x[1:]})[0])


def test_other_dims_stay_dynamic():
    text = "g (float[1, t, 8] x) => (float[1, t, 2, 4] y) { e = Exp(x) \n y = Reshape(e, s) }"
    free, x = free_batch(graphrt.load(parsed(text, s=np.array([1, -1, 2, 4])))), normal(3, 5, 8)
    assert free.program.outputs[0].type.shape == ("batch", "t", 2, 4)
    close(run(free, x=x), np.exp(x).reshape(3, 5, 2, 4))


def test_an_input_that_is_a_setting_stays_one_number():
    text = "g (float[1, 8] x, int64[1] k) => (y) { y, places = TopK(x, k) }"
    free, x = free_batch(graphrt.load(parsed(text))), normal(3, 8)
    close(run(free, x=x, k=[2]), -np.sort(-x)[:, :2])


def test_a_free_model_stays_as_it_is():
    for proto in (perceptron(), fixed(mean_over_all, 1, "n")):
        model = graphrt.load(proto)
        assert free_batch(model).program == model.program


def test_what_cannot_be_freed_is_named():
    for model, message in [
        (graphrt.load(fixed(softmax_over_the_batch, 2)), "softmax op 'y' mixes the samples"),
        (graphrt.load(fixed(lambda n: ("y = NonZero(x)", {}), 1)), "nonzero op 'y'.* depend on the data"),
        (quantize(graphrt.load(fixed(class_token, 1))), "Dequantize the model first"),
        (graphrt.load(parsed("g (float x) => (y) { y = Exp(x) }")), "no batch to free"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            free_batch(model)
