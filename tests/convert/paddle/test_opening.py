"""Every way to name a model, and weights that are missing or do not fit."""

import json
import shutil

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.convert.paddle.weights import index_records, read_records
from graphrt.ir import TensorType
from tests.convert.paddle import files
from tests.convert.paddle.files import DATA, FORMATS, SUFFIXES, WEIGHTS, copy_of, record, records, write_fluid


def assert_same_model(got, want):
    assert str(got.program) == str(want.program)
    np.testing.assert_equal(dict(got.params), dict(want.params))


@pytest.mark.parametrize("format_", FORMATS)
def test_a_file_a_prefix_and_a_folder_are_one_model(format_, tmp_path):
    folder, suffix = copy_of(f"mlp_{format_}", tmp_path / "mon modèle v1.2"), SUFFIXES[format_]
    (folder / "config.json").write_text("{}")
    want = graphrt.load(DATA / f"mlp_{format_}")
    for name in (folder, f"{folder}/", folder / "model", str(folder / f"model{suffix}")):
        assert_same_model(graphrt.load(name), want)
    for old in (suffix, ".pdiparams"):
        (folder / f"model{old}").rename(folder / f"Net v1.2{old.upper()}")
    for name in (folder, folder / "Net v1.2", folder / f"Net v1.2{suffix.upper()}"):
        assert_same_model(graphrt.load(name), want)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_again_is_the_same_model(encoding, tmp_path):
    program = copy_of("cond_while_pir", tmp_path / "m") / "model.json"
    program.write_text(json.dumps(json.loads(program.read_text()), indent=2), encoding, newline="\r\n")
    assert_same_model(graphrt.load(program.parent), graphrt.load(DATA / "cond_while_pir"))


@pytest.mark.parametrize("combined", [None, "__params__", "params"])
def test_a_paddle_1_folder_opens(combined, tmp_path):
    folder = write_fluid(tmp_path / "m", combined)
    for name in (folder, folder / "__model__"):
        assert graphrt.load(name).run({"x": np.float32([5, 6])})["y"].tolist() == [35, 52]


def test_a_missing_file_of_a_paddle_1_folder_is_named(tmp_path):
    (write_fluid(tmp_path / "m") / "w_2").unlink()
    with pytest.raises(GraphrtError, match="none for 'w_2'"):
        graphrt.load(tmp_path / "m")


def test_a_variables_name_cannot_lead_out_of_the_folder(tmp_path):
    (tmp_path / "outside").write_bytes(record(WEIGHTS["w_2"]))
    (tmp_path / "m").mkdir()
    for name in ("../outside", str(tmp_path / "outside")):
        ops = [files.legacy_op("assign", {"X": name}, {"Out": "y"})]
        with pytest.raises(GraphrtError, match="are missing"):
            graphrt.load(files.write_legacy(tmp_path / "m" / "__model__", ops, weights=[name]))


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no model.pdiparams beside it"),
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "HTML"),
        ((DATA / "state_dict_pir" / "model.pdparams").read_bytes(), "a pickle"),
    ],
    ids=["missing", "empty", "lfs", "html", "pdparams"],
)
def test_what_stands_in_place_of_the_weights_is_named(format_, content, message, tmp_path):
    weights = copy_of(f"mlp_{format_}", tmp_path / "m") / "model.pdiparams"
    weights.unlink() if content is None else weights.write_bytes(content)
    with pytest.raises(GraphrtError, match=message):
        graphrt.load(weights.parent)


def test_the_weights_file_or_a_folder_of_two_models_is_not_a_model(tmp_path):
    folder = copy_of("mlp_pir", tmp_path / "m")
    with pytest.raises(GraphrtError, match="weights file.*Did you mean .*model.json"):
        graphrt.load(folder / "model.pdiparams")
    shutil.copy(DATA / "mlp_legacy" / "model.pdmodel", folder)
    with pytest.raises(GraphrtError, match="2 models: model.json, model.pdmodel"):
        graphrt.load(folder)


def test_every_truncation_names_the_first_tensor_that_is_cut(tmp_path):
    weights, whole = write_fluid(tmp_path / "m", "__params__") / "__params__", records(WEIGHTS)
    for length in range(1, len(whole)):
        weights.write_bytes(whole[:length])
        with pytest.raises(
            GraphrtError, match=f"__params__ fails at the tensor '{'w_10' if length < len(whole) / 2 else 'w_2'}'"
        ):
            graphrt.load(weights.parent)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (records(WEIGHTS | {"w_2": np.ones(3)}), r"'w_2' \(2 of 2\). The file holds float32\[3\].*needs float32\[2\]"),
        (records(WEIGHTS).replace(b"\x08\x05", b"\x08\x02"), "'w_10'.*holds int32"),
        (records(WEIGHTS | {"x": np.ones(2)}), "32 bytes more than the program needs, after its last tensor, 'w_2'"),
        (records(WEIGHTS)[:32] + b"\xff" * 32, "'w_2'.*No tensor record starts at byte 32"),
    ],
    ids=["shape", "dtype", "surplus", "damage"],
)
def test_weights_that_do_not_fit_name_the_first_tensor_at_fault(content, message, tmp_path):
    (write_fluid(tmp_path / "m", "__params__") / "__params__").write_bytes(content)
    with pytest.raises(GraphrtError, match=message):
        graphrt.load(tmp_path / "m")


@pytest.mark.parametrize("format_", FORMATS)
def test_every_dtype_is_read_exactly(format_):
    folder = DATA / f"all_dtypes_{format_}"
    names, path = json.loads((folder / "order.json").read_text()), folder / "all.pdiparams"
    got = read_records(path, index_records(path, dict.fromkeys(names, TensorType())))
    assert list(got) == names
    for name, want in np.load(folder / "expected.npz").items():
        assert got[name].dtype.name == (want.dtype.name if name in ("scalar_0d", "vector_1") else name)
        assert (got[name].shape, got[name].tobytes()) == (want.shape, want.tobytes())
