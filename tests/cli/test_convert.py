"""`graphrt convert` and `graphrt export`."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import graphrt
from graphrt.cli.verify import compare
from graphrt.convert import references
from graphrt.convert.paddle.importer import read_graph
from graphrt.ir import DTYPES
from tests.convert.onnx.graphs import parsed
from tests.formats.samples import same

PADDLE = Path(__file__).parents[1] / "data" / "paddle"
W = np.arange(12, dtype="float32").reshape(3, 4) / 10


@pytest.fixture
def source(cli):
    text = "g (float[n, 3] x) => (float[n, 4] y) { a = MatMul(x, w)\n b = Tanh(a)\n y = Add(a, b) }"
    onnx.save(parsed(text, w=W), "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)


def test_a_model_is_converted_and_run(cli, source):
    assert "ops, and 1 tensor (48 bytes)" in cli("convert m.onnx -o 'mon modèle.GRT'").out
    Path("w.bin").unlink()
    cli("run 'mon modèle.GRT' --inputs x.npy -o out.npz")
    a = np.load("x.npy") @ W
    np.testing.assert_allclose(np.load("out.npz")["y"], a + np.tanh(a), rtol=1e-5)


def test_a_state_dict_becomes_a_checkpoint(cli):
    cli("convert -o w.safetensors", PADDLE / "state_dict_pir/model.pdparams")
    expected = dict(np.load(PADDLE / "state_dict_pir/expected.npz"))
    expected["brain"] = expected["brain"].view(DTYPES["bfloat16"])
    assert same(graphrt.load_combine("w.safetensors", list(expected)), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert m.onnx -o m.onnx", "this command reads it"),
        ("convert m.onnx -o w.bin", "w.bin exists and is not a graphrt program"),
        ("convert m.onnx -o other.pdmodel", "name it other.grt or other.onnx"),
        ("convert model.pdparams -o m.onnx", "m.onnx exists and is not a checkpoint"),
        ("convert model.pdparams -o w.safetensors --verify", "nothing to run"),
        ("convert dense.grt -o m.grt --verify", "no other runtime runs it"),
        ("convert m.onnx -o m.grt --tolerance nan", "not a number from 0 up"),
        ("export dense.grt --source m.onnx -o out.onnx", "no parameter named 'b'"),
        ("export m.onnx --source dense.grt -o out.onnx", "is a graphrt model"),
        ("export dense.grt --source m.onnx -o dense.grt", "this command reads it"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(cli, source, line, message):
    shutil.copy(PADDLE / "state_dict_pir/model.pdparams", ".")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    cli(line, error=message)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_damaged_grt_is_replaced(cli, source):
    Path("dense.grt").write_bytes(b"junk")
    cli("convert m.onnx -o dense.grt")
    assert same(graphrt.load("dense.grt").params, {"w": W})


def test_verify_passes_a_right_conversion(cli, source):
    assert "Matches onnxruntime" in cli("convert m.onnx -o m.grt --verify").out
    assert "Matches onnxruntime" in cli("convert m.onnx -o m.grt --inputs x.npy").out


def test_verify_names_the_first_value_that_differs(cli, source, registries):
    graphrt.kernel("tanh", target="cpu")(lambda x: x * 0.5)
    message = cli("convert m.onnx -o m.grt --verify", error="first value that differs is 'b', from the tanh op").err
    assert "Output 'y' differs from onnxruntime's" in message
    assert not Path("m.grt").exists()
    cli("convert m.onnx -o m.grt --verify --tolerance 10")


def test_verify_never_passes_for_want_of_a_comparison(cli, source, monkeypatch):
    onnx.save(parsed("g (float[2] x) => (float[2] y) { y = RandomUniformLike(x) }"), "random.onnx")
    cli("convert random.onnx -o m.grt --verify", error="every output is random")
    onnx.save(parsed("g (bfloat16[2] x) => (bfloat16[2] y) { y = Tanh(x) }", opset=13), "narrow.onnx")
    cli("convert narrow.onnx -o m.grt --verify", error="onnxruntime fails on this model")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    cli("convert m.onnx -o m.grt --verify", error="pip install onnxruntime")


@pytest.mark.parametrize(
    ("found", "expected", "matches"),
    [
        ([np.nan, np.inf, 100, 0.05], [np.nan, np.inf, 100, 0], True),
        ([np.inf, 1.01], [np.inf, 1.0], False),
        ([np.nan], [1.0], False),
        ([1.0], [np.nan], False),
        ([np.inf], [-np.inf], False),
        ([2e-5], [1e-5], False),
        ([1 + 1j], [1 - 1j], False),
        ([2**60 + 1], [2**60], False),
        ([1.0], [[1.0]], False),
        ([1.0], [1], False),
    ],
)
def test_what_counts_as_a_difference(found, expected, matches):
    assert compare(np.array(found), np.array(expected), 1e-3).matches == matches
    assert compare([np.array(found)], [np.array(expected)], 1e-3).matches == matches


@pytest.mark.parametrize(
    ("file", "fetching"),
    [("mlp_pir/model.json", references._pir_fetching), ("mlp_legacy/model.pdmodel", references._legacy_fetching)],
)
def test_a_paddle_program_is_made_to_fetch_inner_values(tmp_path, file, fetching):
    graph = read_graph(PADDLE / file)
    names = [node.results[0] for node in graph.block.nodes[:3]]
    (copy := tmp_path / Path(file).name).write_bytes(fetching((PADDLE / file).read_bytes(), names)[0])
    assert read_graph(copy).block.results == (*graph.block.results, *names)
    assert read_graph(copy).output_names == (*graph.output_names, *names)


@pytest.mark.skipif(not find_spec("paddle"), reason="Paddle is not installed")
@pytest.mark.parametrize("case", ["mlp_legacy", "mlp_pir"])
def test_verify_compares_with_paddle(cli, registries, case):
    assert "Matches Paddle" in cli("convert -o m.grt --verify", PADDLE / case).out
    graphrt.kernel("tanh", target="cpu")(lambda x: x * 0.5)
    cli("convert -o m.grt --verify", PADDLE / case, error="from the tanh op")


@pytest.mark.parametrize("weights", ["tuned.grt", "tuned.safetensors"])
def test_exported_weights_run_in_onnxruntime(cli, source, weights):
    graphrt.Model(graphrt.load("m.onnx").program, {"w": -W}).save("tuned.grt")
    graphrt.save_combine({"w": -W, "graphrt.train/step": np.array(3)}, "tuned.safetensors")
    assert "with 1 tensor" in cli(f"export {weights} --source m.onnx -o tuned.onnx").out
    x = np.load("x.npy")
    (y,) = onnxruntime.InferenceSession("tuned.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, -x @ W - np.tanh(x @ W), rtol=1e-5)


def test_a_paddle_model_comes_back_byte_for_byte(cli):
    cli("convert -o m.grt", PADDLE / "mlp_legacy")
    cli("export m.grt -o copy --source", PADDLE / "mlp_legacy")
    assert Path("copy/model.pdiparams").read_bytes() == (PADDLE / "mlp_legacy/model.pdiparams").read_bytes()


def test_any_model_becomes_onnx_that_onnxruntime_verifies(cli):
    result = cli("convert dense.grt -o out.onnx --opset 13 --verify")
    assert "Matches onnxruntime" in result.out and "of opset 13" in result.out
    assert graphrt.load("out.onnx").params.keys() == graphrt.load("dense.grt").params.keys()


def test_onnx_that_onnxruntime_cannot_run_is_not_written(cli):
    onnx.save(parsed("g (double[2] x) => (double[2] y) { y = Atanh(x) }"), "double.onnx")
    cli("convert double.onnx -o out.onnx --verify", error="onnxruntime cannot load")
    assert not Path("out.onnx").exists()


def test_a_paddle_models_classes_become_metadata(cli):
    shutil.copytree(PADDLE / "mlp_pir", "m")
    Path("m/inference.yml").write_text("PostProcess:\n  character_dict:\n  - é\n  - '0'\n", "utf-8")
    Path("m/model.labels.txt").write_text("cat\nsea lion\n")
    for name in ("m.onnx", "m.grt"):
        cli(f"convert m -o {name}")
        assert graphrt.load(name).metadata == {"character": "é\n0", "labels": '["cat", "sea lion"]'}
    cli("convert m --classes 3 -o m.onnx")
    assert graphrt.load("m.onnx").metadata == {}
    Path("m/inference.yml").write_text("[")
    assert "is not copied" in cli("convert m -o m.onnx").err
