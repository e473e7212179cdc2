import numpy as np
import onnx
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.edit import batch, free_batch
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.edit.models import close, perceptron, run
from tests.edit.one_sample import OneSample


def assert_apart(proto, x):
    free = free_batch(graphrt.load(proto))
    close(run(free, x=x), np.concatenate([onnxruntime_outputs(proto, {"x": row[None]})[0] for row in x]))
    return free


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


def own_rows(n, rows=4):
    body = """flat = Flatten <axis=2> (x) \n sums = ReduceSum <keepdims=0> (x, last)
        best = ArgMax <axis=1, keepdims=0> (sums) \n places = Add(best, starts) \n y = Gather(flat, places)"""
    return body, {"last": [2], "starts": rows * np.arange(n)}


def mean_over_all(n):
    return "mean = ReduceMean(x) \n y = Sub(x, mean)", {}


def softmax_over_the_batch(n):
    return "y = Softmax <axis=0> (x)", {}


def fixed(make, n, dim=None):
    body, stored = make(n)
    return parsed(f"g (float[{dim or n}, 4, 8] x) => (y) {{ {body} }}", **{k: np.array(v) for k, v in stored.items()})


@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("make", [class_token, time_major_attention, first_state, resized, flat_lookup, own_rows])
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
    model = graphrt.load(perceptron())
    assert free_batch(model).program == model.program


def test_a_renamed_dim_does_not_hide_mixing():
    free, x = free_batch(graphrt.load(fixed(mean_over_all, 1, "n"))), normal(5, 4, 8)
    close(run(free, x=x), x - x.mean((1, 2), keepdims=True))


def test_each_sample_is_quantised_by_its_own_range():
    text = """g (float[1, 8] x) => (float[1, 3] y) { codes, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(codes, w, zero) \n floats = Cast <to=1> (sums) \n y = Mul(floats, scale) }"""
    assert_apart(
        parsed(text, w=np.arange(24, dtype=np.int8).reshape(8, 3)), x=normal(3, 8) * np.float32([[1], [9], [90]])
    )


def test_indices_that_lead_into_another_sample_are_refused():
    with pytest.raises(GraphrtError, match="gather op 'y' mixes the samples"):
        free_batch(graphrt.load(fixed(lambda n: own_rows(n, rows=3), 2)))


def test_sizes_that_depend_on_the_data_stay_inside_the_loop():
    text = """g (float[1, 8] x) => (float[1, 8] y) { kept = Greater(x, zero) \n places = NonZero(kept)
        rows = Transpose(places) \n values = GatherND(x, rows) \n total = ReduceSum <keepdims=0> (values)
        y = Mul(x, total) }"""
    free = assert_apart(parsed(text, zero=np.float32(0)), x=np.abs(normal(4, 8)) - np.float32([[0], [0.5], [1], [9]]))
    assert [op.kind for op in free.program.ops].count("scan") == 1


def test_texts_of_any_number_of_words():
    b = graphrt.Builder()
    words = b.op("tokenize", b.op("normalize_strings", b.input("x", [1], "string"), case="lower"), pattern="[a-z]+")
    terms = {"words": np.array(["bad", "good"]), "lengths": np.array([1, 1]), "columns": np.array([0, 1])}
    b.output("y", b.op("count_terms", words, width=2, **terms))
    free = free_batch(graphrt.Model(b.build()))
    assert run(free, x=["Good, so good", "bad", ""]).tolist() == [[0, 2], [1, 0], [0, 0]]


def test_each_sample_draws_its_own_noise():
    free = free_batch(graphrt.load(parsed("g (float[1, 8] x) => (y) { y = RandomNormalLike(x) }")))
    assert len(np.unique(run(free, x=normal(3, 8)))) == 24


def test_a_sample_reads_only_its_own_rows():
    text = """g (int64[1, 6] x) => (float[1, 4] y) { vectors = Gather(table, x) \n sums = CumSum(vectors, one)
        rows = Flatten <axis=2> (sums) \n end = ArgMax <axis=1, keepdims=0> (x) \n y = Gather(rows, end) }"""
    x = np.array([[1, 9, 2, 3, 4, 5], [1, 2, 3, 4, 9, 5], [9, 8, 7, 6, 5, 4]])
    free = assert_apart(parsed(text, table=normal(10, 4), one=np.int64(1)), x=x)
    assert not any(op.subprograms for op in free.program.ops)


@pytest.mark.parametrize("n", [1, 2])
def test_both_sides_of_a_branch_are_entered(n):
    text = f"""g (float[{n}, 8] x, bool flag) => (float[{n}, 8] y) {{ y = If(flag) <
        then_branch = a () => (float[{n}, 8] c) {{ mean = ReduceMean(x) \n c = Sub(x, mean) }},
        else_branch = b () => (float[{n}, 8] same) {{ same = Neg(x) }} > }}"""
    model, x = graphrt.load(parsed(text)), normal(3, 8)
    if n == 2:
        with pytest.raises(GraphrtError, match="reduce_mean op 'mean' mixes the samples"):
            free_batch(model)
    else:
        close(run(free_batch(model), x=x, flag=True), x - x.mean(1, keepdims=True))
        close(run(free_batch(model), x=x, flag=False), -x)


def test_a_state_goes_out_on_the_axis_that_it_came_in_on():
    text = """g (float[1, 5, 4] x, float[1, 1, 6] state) => (float[1, 1, 6] next) {
        steps = Transpose <perm=[1, 0, 2]> (x) \n all, next = GRU <hidden_size=6> (steps, w, r, "", "", state) }"""
    proto, x, state = parsed(text, w=normal(1, 18, 4), r=normal(1, 18, 6)), normal(3, 5, 4), normal(1, 3, 6)
    free = free_batch(graphrt.load(proto))
    assert free.program.inputs[1].type.shape == free.program.outputs[0].type.shape == (1, "batch", 6)
    want = [onnxruntime_outputs(proto, {"x": x[[i]], "state": state[:, [i]]})[0] for i in range(3)]
    close(run(free, x=x, state=state), np.concatenate(want, 1))


def test_an_ambiguous_axis_is_asked_for():
    text = "g (float[1, 4] x, float[2, 1, 1, 4] state) => (y, next) { y = Exp(x) \n next = Neg(state) }"
    model = graphrt.load(parsed(text))
    with pytest.raises(GraphrtError, match="axis 1 or 2. Say which, with --batch-axis state=1"):
        free_batch(model)
    for axis, shape in [(-2, (2, 1, "batch", 4)), (None, (2, 1, 1, 4))]:
        assert free_batch(model, {"state": axis}).program.inputs[1].type.shape == shape
    for axes, message in [
        ({"stat": 1}, "no input 'stat'"),
        ({"state": 4}, "no axis 4"),
        ({"state": 0}, "'state' is 2"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            free_batch(model, axes)


def test_what_cannot_be_freed_is_named():
    def uneven(n):
        return "y = Add(x, c)", {"c": normal(n, 1, 8)}

    for model, message in [
        (graphrt.load(fixed(softmax_over_the_batch, 2)), "softmax op 'y' mixes the samples"),
        (graphrt.load(fixed(uneven, 2)), "add op 'y' .* treats them differently"),
        (graphrt.load(fixed(lambda n: ("y = NonZero(x)", {}), 1)), "nonzero op 'y'.* depend on the data"),
        (graphrt.load(parsed("g (float x) => (y) { y = Exp(x) }")), "no batch to free"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            free_batch(model)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_give_each_sample_its_own_result(seed, monkeypatch, tmp_path):
    monkeypatch.setattr(batch, "_check", lambda *_: False)  # The rules alone must be right.
    case = OneSample(seed)
    model, samples = graphrt.Model(case.program), [case.sample() for _ in range(3)]
    inputs = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    free = free_batch(model)
    free.save(tmp_path / "free.onnx")
    for flag in ({"flag": np.array(False)}, {"flag": np.array(True)}):
        apart = [list(model.run(sample | flag).values()) for sample in samples]
        judged = onnxruntime_outputs(onnx.load(tmp_path / "free.onnx"), inputs | flag)
        for found in (free.run(inputs | flag).values(), judged):
            for y, *wanted in zip(found, *apart, strict=True):
                np.testing.assert_allclose(y, np.concatenate(wanted), 1e-4, 1e-4, strict=True)
