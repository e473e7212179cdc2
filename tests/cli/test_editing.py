import os
import re

import numpy as np
import onnx
import pytest

import graphrt
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.convert.paddle.files import DATA
from tests.edit.models import close, convnet, error, perceptron
from tests.edit.test_batch import class_token, fixed


def test_a_cut_reaches_onnxruntime(cli):
    onnx.save(perceptron(), "m.onnx")
    cli("convert m.onnx -o part.onnx --from-value hidden --to-value scores,y --verify")
    hidden, params = normal(2, 16), graphrt.load("m.onnx").params
    close(onnxruntime_outputs("part.onnx", {"hidden": hidden})[0], hidden @ params["w2"].T + params["b2"])
    cli("convert m.onnx -o wrong.onnx --to-value hiden", error="Nearest names: 'hidden'")


def test_a_free_batch_with_other_classes(cli):
    onnx.save(fixed(class_token, 1), "m.onnx")
    cli("convert m.onnx -o free.onnx --free-batch --to-value scores --classes 7")
    assert onnxruntime_outputs("free.onnx", {"x": normal(3, 4, 8)})[0].shape == (15, 7)


@pytest.mark.parametrize(
    "flags, op", [("int8 --calibration images.npy", "QuantizeLinear"), ("int4 --calibration images.npy", "MatMulNBits")]
)
def test_quantising_reports_the_true_error(cli, flags, op):
    feed = {"x": normal(1, 3, 8, 8)}
    onnx.save(convnet(), "m.onnx")
    np.save("images.npy", normal(200, 3, 8, 8))
    np.save("one.npy", feed["x"])
    out = cli(f"convert m.onnx -o small.onnx --inputs one.npy --quantize {flags} --keep w1").out
    assert re.search(r"the weights go from 24.\d KiB to \d.\d KiB, 0.[123]\d of their size", out)
    assert re.search(r"a run goes from \S+ ms to \S+ ms", out) and "1 layer in float32, as asked:\n  c1" in out
    assert op in {node.op_type for node in onnx.load("small.onnx").graph.node}
    (got,), (want,) = (onnxruntime_outputs(name, feed) for name in ("small.onnx", "m.onnx"))
    assert float(re.search(r"y +relative error (\S+);", out)[1]) == pytest.approx(error(got, want), rel=0.1)
    cli("convert small.onnx -o back.grt --dequantize")
    assert len(graphrt.load("back.grt").trainable) == 7


def test_a_model_outside_the_bound_is_not_written(cli):
    onnx.save(convnet(), "m.onnx")
    np.save("images.npy", normal(8, 3, 8, 8))
    cli("convert m.onnx -o small.onnx --quantize int8 --inputs images.npy --max-drop 1e-6", error="No choice")
    cli("convert m.onnx -o small.onnx --quantize int8 --max-drop 0.1", error="measured on samples")
    assert not os.path.exists("small.onnx")


def test_without_samples_a_decoder_is_measured_with_an_empty_cache(cli):
    text = """g (int64[b, t] ids, float[b, all, 1] mask, float[b, old, 8] past_keys) => (y) {
        new = Gather(table, ids)
        keys = Concat<axis = 1>(past_keys, new)
        y = Mul(keys, mask)
    }"""
    onnx.save(parsed(text, table=normal(20, 8)), "m.onnx")
    out = cli("convert m.onnx -o small.onnx --quantize int8").out
    assert "relative error 0.00" in out and "--data or --calibration" in out


@pytest.mark.parametrize("source, output", [("mlp_pir", "new"), ("mlp_legacy", "new/mine.pdmodel")])
def test_a_paddle_model_stays_paddle(cli, source, output):
    cli(f"convert -o {output} --classes 3", DATA / source)
    assert graphrt.load("new").program.outputs[0].type.shape[-1] == 3
    cli("convert -o other.pdmodel --classes 3 --quantize int8", DATA / source, error="--quantize changes more")


def test_wrong_flags(cli):
    cli("convert dense.grt -o m.pdmodel --classes 3", error="the source is not a Paddle model")
    cli("convert dense.grt -o m.grt --calibration x.npy", error="--calibration is for --quantize")
    cli("convert dense.grt -o m.grt --classes 0", error="not a number of classes")
    cli("convert dense.grt -o m.grt --quantize int8 --calibration gone.npz", error="gone.npz")
