"""What people give in place of a model gets a message that names the cause."""

import gzip
import io
import os
import pickle
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphrt
from graphrt import GraphrtError
from tests.convert.onnx.graphs import parsed
from tests.convert.paddle.files import DATA, copy_of
from tests.programs import dense

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"
HTML = b"\n\n<!DOCTYPE html>\n<html><head><title>Sign in</title>"


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"\x80\x02}.")
    return buffer.getvalue()


def write_onnx(path):
    model = parsed("g (float[64] x) => (float[64] y) { y = Add(x, w) }", w=np.ones(64, "float32"))
    onnx.save(model, path, format="protobuf", save_as_external_data=True, location="weights.bin", size_threshold=0)


# Each format: how to write a model into a new folder, its program's name, and a pattern for its weights.
FORMATS = {
    "graphrt": (lambda f: (f.mkdir(), graphrt.Model(*dense()).save(f / "model.grt")), "model.grt", "*.safetensors"),
    "onnx": (lambda f: (f.mkdir(), write_onnx(f / "model.onnx")), "model.onnx", "weights.bin"),
    "legacy": (lambda f: copy_of("mlp_legacy", f), "model.pdmodel", "*.pdiparams"),
    "pir": (lambda f: copy_of("mlp_pir", f), "model.json", "*.pdiparams"),
}


@pytest.fixture(params=FORMATS)
def files(request, tmp_path):
    """A model's program and weights, in a folder with a space and an accent in its name."""
    write, program, weights = FORMATS[request.param]
    write(folder := tmp_path / "mes modèles [1]")
    return folder / program, next(folder.glob(weights))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "an empty file"),
        (LFS, "Git LFS pointer.*git lfs pull"),
        (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (HTML, "an HTML or XML page"),
        (zipped("model/data.pkl"), "a PyTorch file.*torch.onnx.export"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch file"),
        (zipped("x.npy"), "a NumPy file"),
        (zipped("model/model.onnx"), "an archive. Unpack it"),
        (gzip.compress(b"model"), "an archive"),
        (tarfile.TarInfo("inference.pdmodel").tobuf(), "an archive"),
        ((DATA / "state_dict_pir/model.pdparams").read_bytes(), "weights but no program"),
        (b"GGUF\x03\0\0\0", "a GGUF file"),
        (b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        (b"\x1c\0\0\0TFL3", "a TensorFlow Lite model"),
        (b"\x14\0\0\0ORTM", ".ort format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["model.grt", "model.onnx", "model.pdmodel", "model.json", "model.pt", "__model__"])
def test_another_kind_of_file_as_the_model(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GraphrtError, match=f"{name} is .*{message}"):
        graphrt.load(tmp_path / name)


@pytest.mark.parametrize(("content", "message"), [(LFS, "Git LFS pointer"), (HTML, "HTML")], ids=["lfs", "html"])
def test_another_kind_of_file_as_the_weights(files, content, message):
    files[1].write_bytes(content)
    with pytest.raises(GraphrtError, match=f"{files[1].name}.*{message}"):
        graphrt.load(files[0])


def test_missing_weights(files):
    files[1].unlink()
    with pytest.raises(GraphrtError, match=files[1].name):
        graphrt.load(files[0])


def test_the_weights_given_as_the_model(files):
    with pytest.raises(GraphrtError, match=f"weights.*Did you mean .*{files[0].name}"):
        graphrt.load(files[1])


def test_a_file_a_folder_and_a_prefix_in_upper_case_are_the_same_model(files):
    expected = graphrt.load(str(files[0])).program
    program = files[0].rename(files[0].with_suffix(files[0].suffix.upper()))
    if files[1].suffix != ".bin":  # An ONNX file spells out the name of its data.
        files[1].rename(files[1].with_suffix(files[1].suffix.upper()))
    program.with_name("config.json").write_text('{"model_type": "bert"}')
    program.with_name(f"._{program.name}").write_bytes(b"\0\5\x16\7")  # What macOS adds to an archive.
    for path in (program, program.parent, program.with_suffix("")):
        assert graphrt.load(path).program == expected


def test_the_content_decides_before_the_name(files):
    expected = graphrt.load(files[0]).program
    assert graphrt.load(files[0].rename(files[0].with_suffix(".download"))).program == expected


def test_a_folder_with_two_models(files):
    shutil.copy(files[0], files[0].with_stem("other"))
    with pytest.raises(GraphrtError, match=f"holds 2 models: {files[0].name}, other"):
        graphrt.load(files[0].parent)


def test_a_near_miss_gets_a_suggestion(files):
    for path in (files[0].with_stem("modle"), files[0].parents[1]):
        with pytest.raises(GraphrtError, match=f"Did you mean .*{files[0].name}"):
            graphrt.load(path)


def test_what_is_no_model_at_all(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "notes.txt").write_text("Entry not found")
    (tmp_path / "link.onnx").symlink_to("absent")
    os.mkfifo(tmp_path / "pipe")
    messages = {
        "empty": "holds no model.*It is empty",
        "config.json": "JSON, but not a Paddle program",
        "notes.txt": "begins with b'Entry not found'",
        "link.onnx": "No such file",
        "pipe": "a device or a pipe",
        "x" * 300: "name too long",
    }
    for name, message in messages.items():
        with pytest.raises(GraphrtError, match=message):
            graphrt.load(tmp_path / name)
    for value in (None, 3, ""):
        with pytest.raises(GraphrtError, match="a path"):
            graphrt.load(value)


def test_a_missing_extra_gets_its_install_command(tmp_path, monkeypatch):
    write_onnx(tmp_path / "model.onnx")
    for module in ("onnx", "google.protobuf.descriptor_pb2"):
        monkeypatch.setitem(sys.modules, module, None)
    graphrt.convert.paddle.proto._classes.cache_clear()
    model = graphrt.load(tmp_path / "model.onnx")
    for call in (lambda: model.save(tmp_path / "copy.onnx"), lambda: graphrt.load(DATA / "mlp_legacy")):
        with pytest.raises(GraphrtError, match=r'pip install "graphrt\[convert\]"'):
            call()


def test_a_model_given_as_a_checkpoint_and_the_reverse(tmp_path):
    graphrt.Model(*dense()).save(tmp_path / "m.grt")
    with pytest.raises(GraphrtError, match="m.grt is a graphrt program. Open it with graphrt.load"):
        graphrt.load_combine(tmp_path / "m.grt")
    with pytest.raises(GraphrtError, match="is a checkpoint.*graphrt.load_combine"):
        graphrt.load_program(next(Path(tmp_path).glob("*.safetensors")))


@pytest.mark.parametrize(
    ("root", "message"),
    [('net name="g"', "an OpenVINO model"), ('PMML version="4"', "a PMML model"), ("other", "an XML file")],
)
def test_an_xml_model_is_not_called_a_web_page(tmp_path, root, message):
    (tmp_path / "model.xml").write_text(f'<?xml version="1.0"?>\n<!-- Saved. -->\n<{root}/>')
    with pytest.raises(GraphrtError, match=message):
        graphrt.load(tmp_path / "model.xml")
