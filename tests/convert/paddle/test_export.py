import os

import jax.numpy as jnp
import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from tests.convert.paddle.files import SUFFIXES, WEIGHTS, copy_of, record, records, write_fluid


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=["legacy", "pir", "file each", "combined"])
def source(request, tmp_path):
    if request.param in SUFFIXES:
        return copy_of(f"mlp_{request.param}", tmp_path / "source")
    return write_fluid(tmp_path / "source", "__params__" if request.param == "combined" else None)


def test_unchanged_weights_give_the_same_bytes(source, tmp_path):
    graphrt.export_weights(graphrt.load(source).params, source, tmp_path / "new" / "copy")
    assert contents(tmp_path / "new" / "copy") == contents(source)


def test_the_corpus_is_reproduced_byte_for_byte(corpus, tmp_path):
    names = ["ppocr_v2_cls_legacy", "ppocr_v4_det_pir", "bilstm_pir", "mtcnn_rnet_fluid", "mtcnn_pnet_fluid_combined"]
    for case in (corpus / "paddle" / name for name in names):
        graphrt.export_weights(graphrt.load(case).params, case, tmp_path / case.name)
        assert contents(tmp_path / case.name) == {n: data for n, data in contents(case).items() if ".npz" not in n}


def test_new_weights_are_stored_and_the_others_kept(source, tmp_path):
    before, params = contents(source), dict(graphrt.load(source).params)
    first, *_, last = params
    new = {first: jnp.asarray(params[first]) + 1, last: np.asfortranarray(params[last] * 2, "float64")}
    graphrt.export_weights(new, source, tmp_path / "copy")
    np.testing.assert_equal(dict(graphrt.load(tmp_path / "copy").params), params | {n: np.array(new[n]) for n in new})
    assert contents(source) == before


def test_only_the_tensors_data_changes(tmp_path):
    new = {"w_2": np.float32([7, 8])}
    for combined, changed in [("params", {"params": records(WEIGHTS | new)}), (None, {"w_2": record(new["w_2"])})]:
        source = write_fluid(tmp_path / f"{combined}", combined)
        graphrt.export_weights(new, source, tmp_path / f"{combined} copy")
        assert contents(tmp_path / f"{combined} copy") == contents(source) | changed


@pytest.mark.parametrize("format_", SUFFIXES)
def test_a_file_or_a_prefix_names_the_copy_and_its_companions(format_, tmp_path):
    source, suffix = copy_of(f"mlp_{format_}", tmp_path / "source"), SUFFIXES[format_]
    (source / "model.yml").write_text("Global: {}")
    graphrt.export_weights({}, source / f"model{suffix}", tmp_path / "out" / f"a{suffix}")
    graphrt.export_weights({}, source / "model", tmp_path / "out" / "b.v2")
    want = {name.replace("model", stem, 1): data for name, data in contents(source).items() for stem in ("a", "b.v2")}
    assert contents(tmp_path / "out") == want
    with pytest.raises(GraphrtError, match="keeps the format"):
        graphrt.export_weights({}, source, tmp_path / "m.onnx")


def test_a_wrong_weight_is_refused_before_anything_is_written(source, tmp_path):
    name, value = next(iter(graphrt.load(source).params.items()))
    for params, message in [
        ({name + "x": value}, f"no parameter named '{name}x'. Did you mean '{name}'"),
        ({name: value[None]}, f"'{name}' has shape .* new value has shape \\(1, "),
        ({name: value * 1j}, "cannot hold the new value's complex64"),
        ({name: [[1], [2, 3]]}, "not a regular array"),
        ({name: np.full(value.shape, 1e300)}, f"'{name}' is float32, which cannot hold"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            graphrt.export_weights(params, source, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_the_source_is_never_overwritten(source, tmp_path):
    before, zeros = contents(source), {name: 0 * value for name, value in graphrt.load(source).params.items()}
    (tmp_path / "link").symlink_to(source)
    for destination in (source, tmp_path / "link"):
        with pytest.raises(GraphrtError, match="would overwrite the source"):
            graphrt.export_weights(zeros, source, destination)
    assert contents(source) == before


def test_other_weights_that_would_be_read_instead_are_refused(tmp_path):
    source, older = write_fluid(tmp_path / "source"), write_fluid(tmp_path / "older", "__params__")
    with pytest.raises(GraphrtError, match="__params__ would be read instead"):
        graphrt.export_weights({}, source, older)


def test_a_failed_write_leaves_the_earlier_copy_whole(source, tmp_path, monkeypatch):
    graphrt.export_weights({}, source, tmp_path / "copy")
    zeros = {name: 0 * value for name, value in graphrt.load(source).params.items()}
    for succeeding in range(len(contents(source))):
        allowed = list(range(succeeding))

        def fsync(descriptor, allowed=allowed):
            if not allowed:
                raise OSError(28, "No space left on device")
            allowed.pop()

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(GraphrtError, match="No space left"):
            graphrt.export_weights(zeros, source, tmp_path / "copy")
        assert contents(tmp_path / "copy") == contents(source)
