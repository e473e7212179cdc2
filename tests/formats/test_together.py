"""A model of several files is replaced as one, and no write costs another model a file."""

import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.convert.load import read_model
from graphrt.convert.onnx import tensors
from graphrt.convert.paddle import export as paddle_export
from graphrt.formats.reading import old_model_folder
from tests.convert.paddle.files import DATA, copy_of, write_fluid
from tests.formats.faults import before_each_step
from tests.formats.samples import names_in, numbered_model
from tests.formats.test_faults import failing

ONNX = DATA.parent / "onnx" / "external_data" / "model.onnx"
PIR, LEGACY = DATA / "mlp_pir" / "model.json", DATA / "mlp_legacy" / "model.pdmodel"


@pytest.fixture(params=["onnx", "pir", "file each"])
def source(request, tmp_path):
    return {"onnx": ONNX, "pir": PIR}.get(request.param) or write_fluid(tmp_path / "source") / "__model__"


@pytest.fixture
def target(source, tmp_path):
    (tmp_path / "out").mkdir()
    export(1, source, tmp_path / "out" / source.name)
    return tmp_path / "out" / source.name


def export(number, source, target):
    params = {name: np.full_like(value, number) for name, value in read_model(source)[1].items()}
    graphrt.export_weights(params, source, target)


def number_of(path):
    [number] = {int(x) for value in read_model(path)[1].values() for x in np.unique(value)}
    return number


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refuse_links(*args):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.posix
@pytest.mark.parametrize("hard_links", [True, False])
def test_a_kill_at_any_step_leaves_a_whole_model_or_says_where_one_is(source, target, tmp_path, hard_links):
    left = []

    def copy_what_a_kill_would_leave(step):
        if step != "write":
            left.append(shutil.copytree(target.parent, tmp_path / str(len(left))) / target.name)

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(copy_what_a_kill_would_leave, patch.setattr)
        if not hard_links:
            patch.setattr(os, "link", refuse_links)
        export(2, source, target)
    seen = []
    for path in left:
        try:
            seen.append(number_of(path))
        except GraphrtError as error:
            old = old_model_folder(path) / path.name
            assert "interrupted" in str(error) and str(old) in str(error) and number_of(old) == 1
            with pytest.raises(Exception, match="Error parsing"):
                onnx.ModelProto.FromString(path.read_bytes())
            seen.append(1.5)
            graphrt.export_weights({}, old, path)
            assert number_of(path) == 1
        export(3, source, path)
        assert (number_of(path), names_in(path.parent)) == (3, names_in(target.parent))
    assert seen == sorted(seen) and set(seen) == {1, 1.5, 2}


def test_a_failure_at_any_step_puts_the_old_model_back(source, target):
    before = contents(target.parent)
    for nth in itertools.count():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(GraphrtError, match="Input/output error"):
            before_each_step(failing({"write", "fsync", "replace"}, nth, errno.EIO, lasting=False)[0], patch.setattr)
            export(2, source, target)
        if number_of(target) == 2:  # Only the last sync failed.
            break
        assert contents(target.parent) == before
    assert nth > 8


def test_exports_and_loads_at_once(source, target):
    def export_and_load(number):
        export(number % 4, source, target)
        return number_of(target)

    before = names_in(target.parent)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(export_and_load, range(24))) <= set(range(4))
    assert names_in(target.parent) == before


def overtake(monkeypatch, module, name, action):
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: (monkeypatch.undo(), real(*args), action())[1])


@pytest.mark.posix
def test_a_load_follows_an_export_that_overtakes_it(tmp_path, monkeypatch):
    export(1, ONNX, path := tmp_path / "m.onnx")
    overtake(monkeypatch, tensors, "read_extent", lambda: export(2, ONNX, path))
    assert number_of(path) == 2


def test_a_source_that_is_replaced_half_way_is_not_copied(tmp_path, monkeypatch):
    export(1, PIR, path := tmp_path / "m.json")
    overtake(monkeypatch, paddle_export, "open_source", lambda: export(2, PIR, path))
    with pytest.raises(GraphrtError, match="was replaced while it was being copied"):
        graphrt.export_weights({}, path, tmp_path / "copy.json")
    assert names_in(tmp_path) == ["m.json", "m.pdiparams"]


@pytest.mark.posix
@pytest.mark.parametrize("source", ["onnx", "pir"], indirect=True)
@pytest.mark.parametrize("place", ["live/{}", "live/other{suffix}", "out/other{suffix}"])
def test_an_export_through_a_link_is_whole_by_either_name(source, target, tmp_path, place):
    link = tmp_path / place.format(target.name, suffix=target.suffix)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(target)
    for number in (2, 3):
        export(number, source, link)
        assert link.is_symlink() and number_of(link) == number_of(target) == number


@pytest.mark.posix
def test_other_weights_beside_a_link_are_refused(tmp_path):
    for name in ("store", "live"):
        (tmp_path / name).mkdir()
        export(1, ONNX, tmp_path / name / "m.onnx")
    (link := tmp_path / "live" / "m.onnx").unlink()
    link.symlink_to(tmp_path / "store" / "m.onnx")
    with pytest.raises(GraphrtError, match="would be read instead"):
        export(2, ONNX, link)


@pytest.mark.posix
def test_a_link_to_another_models_weights_is_replaced_and_not_followed(tmp_path):
    export(1, PIR, tmp_path / "v1" / "m.json")
    export(1, PIR, tmp_path / "v2" / "m.json")
    (tmp_path / "v2" / "m.pdiparams").unlink()
    (tmp_path / "v2" / "m.pdiparams").symlink_to(tmp_path / "v1" / "m.pdiparams")
    export(2, PIR, tmp_path / "v2" / "m.json")
    assert (number_of(tmp_path / "v1"), number_of(tmp_path / "v2")) == (1, 2)


@pytest.mark.parametrize(("first", "second"), [(PIR, LEGACY), (LEGACY, PIR)])
def test_the_weights_of_the_other_paddle_format_are_not_replaced(tmp_path, first, second):
    export(1, first, tmp_path / first.name)
    before = contents(tmp_path)
    with pytest.raises(GraphrtError, match=f"model.pdiparams, which belongs to .*{first.name}"):
        export(2, second, tmp_path / second.name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
@pytest.mark.parametrize("name", ["best.onnx", "m.onnx.bak"])
def test_the_data_of_a_renamed_onnx_model_is_not_replaced(tmp_path, keep, name):
    export(1, ONNX, tmp_path / "m.onnx")
    keep(tmp_path / "m.onnx", tmp_path / name)
    with pytest.raises(GraphrtError, match=f"belongs to .*{name}"):
        export(2, ONNX, tmp_path / "m.onnx")
    assert number_of(tmp_path / name) == 1


def test_models_of_one_folder_may_share_settings_that_are_equal(tmp_path):
    source = copy_of("mlp_pir", tmp_path / "source") / "model.json"
    source.with_name("infer_cfg.yml").write_text("size: 1")
    for name in ("a.json", "b.json"):
        export(1, source, tmp_path / name)
    source.with_name("infer_cfg.yml").write_text("size: 2")
    with pytest.raises(GraphrtError, match="infer_cfg.yml, which belongs to"):
        export(1, source, tmp_path / "c.json")


@pytest.mark.posix
def test_no_save_replaces_any_file_of_a_foreign_model(tmp_path):
    copy_of("mlp_pir", tmp_path / "pir")
    copy_of("mlp_legacy", tmp_path / "legacy")
    write_fluid(tmp_path / "each")
    write_fluid(tmp_path / "combined", "params")
    (tmp_path / "onnx" / "below").mkdir(parents=True)
    for name, location in [("a.onnx", "weights"), ("renamed.bin", "w.bin"), ("c.onnx", "below/" + "w" * 150)]:
        path = tmp_path / "onnx" / name
        onnx.save(onnx.load(ONNX), path, "protobuf", save_as_external_data=True, location=location, size_threshold=0)
    (tmp_path / "link").symlink_to(tmp_path / "onnx" / "weights")
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0")
    before, (program, params) = contents(tmp_path), numbered_model(1)
    model = graphrt.Model(program, params)
    saves = [model.save, lambda to: graphrt.save_program(program, to), lambda to: graphrt.save_combine(params, to)]
    for path, save in itertools.product(before, saves):
        if (path.suffix, save) != (".onnx", model.save):  # That is how an ONNX model is written.
            with pytest.raises(GraphrtError, match="Cannot write"):
                save(path)
    assert contents(tmp_path) == before


def test_a_file_that_no_model_needs_is_still_replaced(tmp_path):
    export(1, ONNX, tmp_path / "m.onnx")
    (tmp_path / "run.bin").write_text("junk")
    graphrt.save_combine({"w": np.ones(1)}, tmp_path / "run.bin")
    assert list(graphrt.load_combine(tmp_path / "run.bin")) == ["w"]
