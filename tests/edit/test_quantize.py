"""onnxruntime runs every quantised model, as a file, beside the float one."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.edit import dequantize, quantize
from graphrt.edit.schemes import scheme_of
from tests.convert.onnx.graphs import onnxruntime_outputs, parsed
from tests.edit.models import close, convnet, error, kinds, labelled, normal, perceptron, run, tied_language_model

MODELS = {
    "convnet": (convnet(), {"x": normal(128, 3, 8, 8)}),
    "tied": (tied_language_model(), {"ids": np.arange(160).reshape(16, 10) * 7 % 20}),
}


def size(model):
    return sum(array.nbytes for array in model.params.values())


@pytest.fixture
def judged(tmp_path):
    """Quantises, and gives the report and the results of both files."""

    def judged(proto, feed, *arguments, **options):
        reports = []
        quantize(graphrt.load(proto), *arguments, report=reports.append, **options).save(tmp_path / "small.onnx")
        return reports[0], onnxruntime_outputs(tmp_path / "small.onnx", feed)[0], onnxruntime_outputs(proto, feed)[0]

    return judged


def kernels_in(path):
    """What onnxruntime makes of the file."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimised.onnx", 3
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "kind, has_samples, limit, op",
    [
        ("int8", False, 0.02, "cast"),
        ("int8", True, 0.04, "quantize"),
        ("int4", False, 0.15, "dequantize_packed"),
        ("int4", True, 0.15, "dequantize_packed"),
    ],
)
def test_there_and_back(name, kind, has_samples, limit, op, tmp_path):
    proto, feed = MODELS[name]
    model, (want,) = graphrt.load(proto), onnxruntime_outputs(proto, feed)
    small = quantize(model, kind, feed if has_samples else None)
    assert op in kinds(small) and scheme_of(small.program) == (kind, op == "quantize") and size(small) < size(model) / 2
    assert 1e-4 < error(run(small, **feed), want) < limit
    small.save(tmp_path / "small.onnx")
    assert error(onnxruntime_outputs(tmp_path / "small.onnx", feed)[0], want) < limit
    back = dequantize(graphrt.load(tmp_path / "small.onnx"))
    assert scheme_of(back.program) is None and error(run(back, **feed), want) < limit
    assert sorted(back.trainable) == sorted(model.trainable)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("has_samples", [False, True])
def test_float16(name, has_samples, judged):
    proto, feed = MODELS[name]
    report, got, want = judged(proto, feed, "float16", feed if has_samples else None)
    assert report.sizes[1] < 0.52 * report.sizes[0] and 0 < error(got, want) < 1e-3


def test_without_samples_onnxruntime_runs_the_float_models_kernels(judged, tmp_path):
    judged(*MODELS["convnet"])
    onnx.save(convnet(), tmp_path / "float.onnx")
    assert kernels_in(tmp_path / "small.onnx").total() <= kernels_in(tmp_path / "float.onnx").total()


LAYERS = {
    "LSTM": ("all, y = LSTM<hidden_size=32, direction='bidirectional'>(x, w, r)", (2, 128, 32), (2, 128, 32)),
    "GRU": ("all, y = GRU<hidden_size=32>(x, w, r)", (1, 96, 32), (1, 96, 32)),
    "left": ("t = Transpose<perm=[0, 2, 1]>(x) h = MatMul(w, t) y = MatMul(r, h)", (64, 32), (64, 64)),
    "einsum": ("h = Einsum<equation='abc,cde->abde'>(x, w) y = MatMul(h, r)", (32, 2, 32), (32, 32)),
    "branch": (
        """total = ReduceSum<keepdims=0>(x) is_so = Greater(total, total)
        y = If(is_so) <then_branch = a () => (float[] p) { p = MatMul(x, w) },
                       else_branch = b () => (float[] q) { t = Transpose(r) q = MatMul(x, t) }>""",
        (32, 64),
        (64, 32),
    ),
    "loop": (
        """three = Constant<value=int64 {3}>()
        y = Loop(three, , x) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {
            on = Identity(go) all, last = GRU<hidden_size=32>(s, w, r) t = Add(s, last)
        }>""",
        (1, 96, 32),
        (1, 96, 32),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("has_samples", [False, True])
def test_every_sort_of_layer_is_rounded(name, has_samples, judged, tmp_path):
    nodes, w, r = LAYERS[name]
    text = f"g (float[t, 2, 32] x) => (y) {{ {nodes} }}".replace("'", '"')
    proto, feed = parsed(text, w=normal(*w) / 8, r=normal(*r, seed=1) / 8), {"x": normal(40, 2, 32)}
    report, got, want = judged(proto, feed, "int8", [feed] if has_samples else None)
    assert report.sizes[1] < 0.3 * report.sizes[0] and 0 < error(got, want) < 0.03
    back = dequantize(graphrt.load(tmp_path / "small.onnx"))
    assert size(back) == report.sizes[0] and error(run(back, **feed), want) < 0.03


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("fill", [-100, -1e9, np.finfo("f").min, -np.inf])
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_scores_beside_the_fill_of_a_mask_stay(kind, fill, share, judged):
    text = """g (int64[n] x) => (y) {
        e = Gather(table, x) s = MatMul(e, head) prior = Gather(moves, x) total = Add(s, prior) y = Softmax(total)
    }"""
    moves = np.where(np.random.default_rng(0).random((20, 64)) < share, np.float32(fill), normal(20, 64))
    proto = parsed(text, table=normal(20, 32), head=normal(32, 64) / 30, moves=moves)
    report, got, want = judged(proto, {"x": np.arange(20)}, kind)
    assert list(report.stayed.values()) == [["prior"]] and error(got, want) < 0.03


def test_a_small_weight_for_a_large_input_keeps_its_digits(judged):
    units = np.float32([1e5, 1e-3] + [1] * 30)
    proto = parsed("g (float[n, 32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 64) / units[:, None])
    report, got, want = judged(proto, {"x": normal(8, 32) * units})
    assert report.sizes[1] < 0.35 * report.sizes[0] and error(got, want) < 0.02


@pytest.mark.parametrize("has_samples", [False, True])
def test_the_quiet_bands_of_a_log_spectrum_survive(has_samples, judged):
    text = """g (float[n, 128] x) => (y) {
        a = MatMul(x, cos) b = MatMul(x, sin) aa = Mul(a, a) bb = Mul(b, b) power = Add(aa, bb)
        bands = MatMul(power, mel) levels = Log(bands) y = MatMul(levels, head)
    }"""
    time, bins = np.arange(128)[:, None], np.arange(64)
    cos, sin = (np.float32(f(2 * np.pi * time * bins / 128) * np.hanning(128)[:, None]) for f in (np.cos, np.sin))
    mel = np.float32(np.maximum(0, 1 - np.abs(bins[:, None] - 2 * np.arange(32)) / 2))
    feed = {"x": np.float32(np.sin(time.T * np.linspace(0.2, 0.6, 32)[:, None]) + 1e-4 * normal(32, 128))}
    proto = parsed(text, cos=cos, sin=sin, mel=mel, head=normal(32, 16))
    _, got, want = judged(proto, feed, "int8", feed if has_samples else None)
    assert 0 < error(got, want) < 0.05


def chain(count, **changed):
    nodes = " ".join(f"c{n} = Conv<pads=[1, 1, 1, 1]>(r{n}, w{n}) r{n + 1} = Relu(c{n})" for n in range(count))
    weights = {f"w{n}": normal(32, 32, 3, 3, seed=n) / 12 for n in range(count)} | changed
    return parsed(f"g (float[n, 32, 6, 6] r0) => (y) {{ {nodes} y = Identity(r{count}) }}", **weights)


PICTURES = {"r0": normal(32, 32, 6, 6)}


def test_a_kept_layer_stays_floats_in_onnxruntime_and_the_head_is_not_rounded(judged, tmp_path):
    report, *_ = judged(chain(4), PICTURES, "int8", PICTURES, keep="w1")
    assert report.stayed == {"float32, as asked": ["c1"]} and report.integer_layers == 2
    assert kernels_in(tmp_path / "small.onnx")["QLinearConv"] == 2


def test_a_mean_that_channels_share_adds_little_error(judged):
    w = normal(16, 256, 1, 1)
    proto = parsed("g (float[n, 256, 2, 2] x) => (y) { y = Conv(x, w) }", w=w - w.mean(1, keepdims=True))
    _, got, want = judged(proto, {"x": normal(4, 256, 2, 2) + 10})
    assert error(got, want) < 0.015


def test_inputs_that_died_in_training_do_not_keep_a_layer_in_floats(judged):
    dead = np.float32(10.0 ** np.random.default_rng(0).uniform(-38, -5, (32, 32, 3, 3)))
    report, got, want = judged(
        chain(1, w0=np.where(np.arange(32)[:, None, None] < 8, dead, normal(32, 32, 3, 3))), PICTURES
    )
    assert not report.stayed and error(got, want) < 0.015


def test_wide_channels_are_evened_out(judged):
    widths = np.float32([60] * 2 + [1] * 30)
    w0, w1 = normal(32, 32, 3, 3) / 12 * widths[:, None, None, None], normal(32, 32, 3, 3) / 12 / widths[:, None, None]
    report, got, want = judged(chain(3, w0=w0, w1=w1), PICTURES, "int8", PICTURES)
    assert report.integer_layers == 2 and not report.stayed and error(got, want) < 0.05


def test_a_bias_makes_up_for_the_mean_error(judged):
    proto = parsed("g (float[n, 256] x) => (y) { y = Gemm(x, w, b) }", w=normal(256, 8), b=normal(8))
    feed = {"x": normal(64, 256) + 20}
    (_, plain, want), (_, corrected, _) = judged(proto, feed), judged(proto, feed, "int8", feed)
    assert error(corrected, want) < 0.2 * error(plain, want)


def test_samples_lessen_the_error_of_4_bits(judged):
    proto = parsed("g (float[n, 96] x) => (y) { y = MatMul(x, w) }", w=normal(96, 40))
    seen, unseen = ({"x": normal(256, 12, seed=seed) @ normal(12, 96)} for seed in (0, 1))
    (_, plain, want), (_, fitted, _) = judged(proto, unseen, "int4"), judged(proto, unseen, "int4", seen)
    assert error(fitted, want) < 0.5 * error(plain, want)


def fragile(end="y = Identity(scores)"):
    """The second of three layers reads a value whose first channel is huge and unused."""
    text = f"""g (float[n, 32] x) => (y) {{
        wide = MatMul(x, w0) narrow = MatMul(wide, w1) active = Tanh(narrow) scores = MatMul(active, w2) {end}
    }}"""
    w0, w1, w2 = (normal(32, 32, seed=seed) / 6 for seed in range(3))
    w0[:, 0], w1[0] = 1e5 * w0[:, 0], 0
    return parsed(text, w0=w0, w1=w1, w2=w2)


ROWS = {"x": normal(200, 32)}


@pytest.mark.parametrize("end", ["y = Identity(scores)", "y = ArgMax<axis=1>(scores)"])
def test_only_the_harmful_rounding_is_given_up(end, judged):
    report, got, want = judged(fragile(end), {"x": normal(200, 32, seed=1)}, "int8", ROWS)
    assert report.stayed == {"float arithmetic, since rounding their activations does most harm": ["narrow"]}
    assert report.error <= report.bound and (np.mean(got == want) > 0.9 if "Arg" in end else error(got, want) < 0.05)


def test_a_small_output_counts_beside_a_large_one(judged):
    proto = fragile("large = Mul(x, many) y = Concat<axis=1>(large, scores)")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1000), "many"))
    _, got, want = judged(proto, ROWS, "int8", ROWS)
    assert error(got[:, 32:], want[:, 32:]) < 0.05


@pytest.mark.parametrize("better", ["higher", "lower"])
def test_a_figure_steers_the_search(better, judged):
    (truth,) = onnxruntime_outputs(fragile(), ROWS)

    def score(model):
        found = error(run(model, **ROWS), truth)
        return 1 - found if better == "higher" else 10 + 10 * found

    report, got, want = judged(fragile(), ROWS, "int8", ROWS, score=score, better=better)
    assert 0 < error(got, want) <= 0.01 and report.figures[0] == pytest.approx(1 if better == "higher" else 10, 1e-4)
    with pytest.raises(GraphrtError, match=r"No choice of roundings is within 1e-05.*figure goes from"):
        judged(fragile(), ROWS, "int8", ROWS, score=score, better=better, max_drop=1e-5)


def test_ranges_are_checked_on_other_samples(judged):
    larger = {"x": 30 * normal(16, 32, seed=1)}
    proto = parsed("g (float[n, 32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 32))
    report, got, want = judged(proto, larger, "int8", ROWS, held_out=larger)
    assert not report.integer_layers and error(got, want) < 0.02


def test_a_lone_sample_gives_no_ranges(judged):
    report, got, want = judged(*MODELS["convnet"], "int8", normal(1, 3, 8, 8))
    assert not report.integer_layers and error(got, want) < 0.02


def test_a_batch_norm_is_folded_before_calibration():
    text = """g (float[n, 3, 8, 8] x) => (y) {
        c = Conv(x, w)
        shifted = Add(c, planes)
        normed = BatchNormalization(shifted, scale, bias, mean, variance)
        y = Relu(normed)
    }"""
    factors, feed = np.array([1, 10, 100, 1000], np.float32), MODELS["convnet"][1]
    stored = {"w": normal(4, 3, 1, 1) * factors.reshape(4, 1, 1, 1), "planes": normal(4, 1, 1), "variance": factors**2}
    proto = parsed(text, **stored, scale=normal(4), bias=normal(4, seed=1), mean=normal(4, seed=2))
    small = quantize(graphrt.load(proto), "int8", feed["x"])
    assert "batch_norm" not in kinds(small)
    close(run(small, **feed), onnxruntime_outputs(proto, feed)[0], 0.03)


def test_the_metadata_stays_and_the_result_saves(tmp_path):
    model, x = labelled(perceptron()), normal(2, 6)
    quantize(model).save(tmp_path / "m.grt")
    loaded = graphrt.load(tmp_path / "m.grt")
    assert loaded.metadata == dequantize(loaded).metadata == model.metadata
    close(run(loaded, x=x), run(model, x=x), 0.05)


def test_what_is_refused():
    model, x = graphrt.load(perceptron()), normal(8, 6)
    for arguments, options, message in [
        ((model, "int3"), {}, "'int8', 'int4' or 'float16', not to 'int3'"),
        ((model, "int8", []), {}, "has no batches"),
        ((model, "int8", "images/"), {}, "must be a list of batches"),
        ((model, "int8", [x, {"z": x}]), {}, "Calibration batch 2: .*'z'"),
        ((model, "int8", [x * np.nan]), {}, "makes 'x' infinite or NaN"),
        ((model, "int8", x), {"max_drop": -1}, "a number from 0 up"),
        ((model,), {"max_drop": 0.1}, "needs samples"),
        ((model,), {"keep": "w3"}, "No layer matches 'w3'.*'w[12]'"),
        ((model,), {"keep": "w*"}, "every layer is kept"),
        ((quantize(model), "int4"), {}, r"quantised already \(int8\)"),
        ((graphrt.load(parsed("g (float[2] x) => (y) { y = Relu(x) }")),), {}, "nothing to quantise"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            quantize(*arguments, **options)
