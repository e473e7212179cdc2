import errno
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import graphrt
from graphrt.errors import GraphrtError
from graphrt.formats import bundle
from graphrt.formats.buffers import is_frozen
from graphrt.formats.bundle import load_model, save_model
from graphrt.formats.checkpoint import save_combine
from graphrt.formats.program_file import load_program, save_program
from graphrt.ir import Builder
from tests.formats.samples import BRANCHING_PARAMS, branching_program, names_in, number_of, numbered_model, same


@pytest.fixture
def path(tmp_path):
    save_model(*numbered_model(1), tmp_path / "m.grt")
    return tmp_path / "m.grt"


def checkpoint_in(folder):
    [file] = folder.glob("*.safetensors")
    return file


NAMES = [
    "m.grt",
    "mon modèle.v2.GRT",
    "[m]",
    "é" * 125 + ".grt",
    *(["*", "\udcff.grt"] if sys.platform == "linux" else []),
]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_model_comes_back_frozen(tmp_path, name):
    save_model(*numbered_model(1), tmp_path / name)
    save_model(branching_program(), BRANCHING_PARAMS, tmp_path / name)
    program, params = load_model(tmp_path / name)
    assert program == branching_program() == load_program(tmp_path / name)
    assert same(params, BRANCHING_PARAMS)
    assert all(map(is_frozen, params.values()))
    assert len(names_in(tmp_path)) == 2


def test_a_model_without_weights_is_one_file(path):
    b = Builder()
    b.output("y", b.input("x"))
    save_model(b.build(), {}, path)
    assert load_model(path) == (b.build(), {})
    assert names_in(path.parent) == ["m.grt"]


def test_saving_again_repairs_a_damaged_checkpoint(path):
    checkpoint_in(path.parent).write_bytes(b"junk")
    save_model(*numbered_model(1), path)
    assert number_of(path) == 1


@pytest.mark.parametrize("name", ["best.grt", "m.grt.bak", ".hidden"])
@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
def test_a_copied_or_renamed_model_keeps_its_weights(path, keep, name):
    other = keep(path, path.with_name(name))
    for number in (2, 3):
        save_model(*numbered_model(number), path)
    assert (number_of(other), number_of(path)) == (1, 3)
    save_model(*numbered_model(4), other)
    assert len(names_in(path.parent)) == 4


def test_a_renamed_checkpoint_is_found_by_its_content_and_kept(path):
    checkpoint = checkpoint_in(path.parent)
    checkpoint.rename(path.with_name(checkpoint.name.replace("m.", "n.", 1)))
    assert number_of(path) == 1
    save_model(*numbered_model(2), path.with_name("n.grt"))
    assert number_of(path) == 1


def test_no_file_of_the_users_is_removed(path):
    checkpoint = checkpoint_in(path.parent)
    for name in ("m.safetensors", "m.0123456789abcdef.safetensors", checkpoint.name.replace("m.", "best.", 1)):
        shutil.copy(checkpoint, path.with_name(name))
    path.with_name("m.fedcba9876543210.safetensors").write_text("notes")
    path.with_name("m.grt.tmp").write_text("notes")
    theirs = set(names_in(path.parent)) - {checkpoint.name}
    save_model(*numbered_model(2), path)
    assert theirs < set(names_in(path.parent))
    assert not checkpoint.exists()


@pytest.mark.posix
def test_private_weights_stay_private(path):
    checkpoint_in(path.parent).chmod(0o600)
    save_model(*numbered_model(2), path)
    assert checkpoint_in(path.parent).stat().st_mode & 0o777 == 0o600


@pytest.mark.posix
def test_weights_are_found_beside_a_link_or_beside_its_target(path, tmp_path_factory):
    links, blobs = tmp_path_factory.mktemp("links"), tmp_path_factory.mktemp("blobs")
    (links / "latest.grt").symlink_to(path)
    assert number_of(links / "latest.grt") == 1
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
    assert number_of(path) == 1


def test_a_reader_follows_a_save_that_overtakes_it(path, monkeypatch):
    find = bundle.find_checkpoint

    def save_first(*args):
        monkeypatch.undo()
        save_model(*numbered_model(2), path)
        return find(*args)

    monkeypatch.setattr(bundle, "find_checkpoint", save_first)
    assert number_of(path) == 2


@pytest.mark.posix
def test_saving_works_on_a_file_system_without_locks(path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    save_model(*numbered_model(2), path)
    assert (number_of(path), len(names_in(path.parent))) == (2, 2)


def test_missing_weights_are_named(path):
    checkpoint = checkpoint_in(path.parent)
    checkpoint.unlink()
    with pytest.raises(GraphrtError, match=f"weights of .*m.grt are missing.*{checkpoint.name}"):
        load_model(path)
    assert load_program(path) == numbered_model(1)[0]


def test_another_models_weights_are_refused(path):
    save_combine(numbered_model(2)[1], other := path.with_name("other"))
    other.replace(checkpoint_in(path.parent))
    with pytest.raises(GraphrtError, match="holds other weights"):
        load_model(path)


def test_a_models_checkpoint_is_not_saved_over(path):
    with pytest.raises(GraphrtError, match="holds the weights of .*m.grt"):
        save_combine(numbered_model(2)[1], checkpoint_in(path.parent))
    assert number_of(path) == 1


def test_a_program_saved_over_a_model_keeps_its_weights_or_is_refused(path):
    save_program(numbered_model(2)[0], path)
    program, params = load_model(path)
    assert program == numbered_model(2)[0] and same(params, numbered_model(1)[1])
    with pytest.raises(GraphrtError, match="it is a saved model, and its weights.* do not fit"):
        save_program(branching_program(), path)
    assert load_model(path)[0] == program


def test_a_program_saved_alone_says_so(path):
    path = path.with_name("alone.grt")
    save_program(numbered_model(1)[0], path)
    with pytest.raises(GraphrtError, match="saved without its weights"):
        load_model(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": np.zeros(2, np.float32)}, r"'w' must be float32\[4096\], but it is float32\[2\]"),
        ({"odd": np.zeros(3)}, r"'odd' must be int8\[3\], but it is float64\[3\]"),
        ({"extra": np.zeros(3)}, "'extra' is not a parameter"),
    ],
)
def test_weights_that_do_not_fit_are_not_saved(path, change, message):
    before, (program, params) = names_in(path.parent), numbered_model(2)
    with pytest.raises(GraphrtError, match=message):
        save_model(program, params | change, path)
    assert (number_of(path), names_in(path.parent)) == (1, before)


def test_a_model_is_not_saved_over_its_source(tmp_path):
    with pytest.raises(GraphrtError, match="name it m.grt"):
        save_model(*numbered_model(1), tmp_path / "m.onnx")


def test_no_writer_replaces_a_file_of_another_format(tmp_path):
    source = Path(__file__).parents[1] / "data/onnx/external_data/model.onnx"
    model = graphrt.load(source)
    writers = {
        "m.grt": model.save,
        "run.ckpt": lambda path: graphrt.save_combine(model.params, path),
        "m.onnx": lambda path: graphrt.export_weights({}, source, path),
    }
    (tmp_path / "m.pdiparams").write_bytes(bytes(64))
    for name, write in writers.items():
        write(tmp_path / name)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for own, write in [*writers.items(), ("m.grt", lambda path: graphrt.save_program(model.program, path))]:
        for name in {*writers, "m.pdiparams"} - {own, "m.onnx" if write == model.save else ""}:  # That is ONNX then.
            with pytest.raises(GraphrtError, match=f"Cannot write .*{name}"):
                write(tmp_path / name)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_optimisers_ops_are_not_saved(tmp_path):
    b = graphrt.Builder()
    b.output("y", b.op("_channels_first", b.input("x")))
    with pytest.raises(GraphrtError, match="holds the op '_channels_first'"):
        graphrt.save_program(b.build(), tmp_path / "m.grt")
