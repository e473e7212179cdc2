"""A model's metadata comes from its source, and survives saving."""

import copy
from pathlib import Path

import msgpack
import numpy as np
import onnx
import pytest
from onnx import helper

import graphrt
from graphrt import GraphrtError

METADATA = {"character": "a\nb\r\n中\n \n", "empty": "", "<b>": "\0"}


@pytest.fixture
def source():
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 2]) for name in "xy")
    weights = onnx.numpy_helper.from_array(np.float32([2, 3]), "w")
    graph = helper.make_graph([helper.make_node("Mul", ["x", "w"], ["y"])], "scaler", [x], [y], [weights])
    model = helper.make_model(graph, producer_name="maker", model_version=7, doc_string="Scales.", domain="org.example")
    helper.set_model_props(model, METADATA)
    return model


def test_it_is_read_from_onnx_and_kept_in_a_grt(source, tmp_path):
    graphrt.load(source).save(tmp_path / "m.grt")
    model = graphrt.load(tmp_path / "m.grt")
    assert list(model.metadata.items()) == list(METADATA.items())
    expected = {"producer_name": "maker", "graph_name": "scaler", "version": "7", "description": "Scales."}
    assert dict(model.program.about).items() >= expected.items()


def test_changes_are_saved_and_follow_the_program_to_new_weights(source, tmp_path):
    model = graphrt.load(source)
    other = copy.copy(model)
    model.metadata["labels"] = "cat dog"
    graphrt.Model(model.program, {"w": np.float32([1, 1])}).save(tmp_path / "m.grt")
    assert graphrt.load(tmp_path / "m.grt").metadata == {**METADATA, "labels": "cat dog"}
    assert other.metadata == METADATA
    assert other.program == model.program


@pytest.mark.parametrize("name", ["m.grt", "m.onnx"])
@pytest.mark.parametrize(("value", "message"), [(["cat"], r"'labels' is \['cat'\]"), ("\udc80", "not valid text")])
def test_anything_but_text_is_refused_before_writing(name, value, message, source, tmp_path):
    model = graphrt.load(source)
    model.metadata["labels"] = value
    with pytest.raises(GraphrtError, match=message):
        model.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_file_without_metadata_is_written_as_format_version_1_had_it(tmp_path):
    old = Path(__file__).parents[1] / "programs" / "square_root.grt"
    model = graphrt.load(old)
    assert model.metadata == {}
    model.save(tmp_path / "m.grt")
    fields = msgpack.unpackb((tmp_path / "m.grt").read_bytes())
    assert fields["version"] == 1
    assert list(fields["program"]) == ["inputs", "params", "ops", "outputs", "overrides"]


def test_text_that_is_not_utf8_does_not_stop_a_model(source):
    data = source.SerializeToString().replace("中".encode(), b"\xd6\xd0!")
    assert graphrt.load(data).metadata["character"] == "a\nb\r\n\\xd6\\xd0!\n \n"


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_the_bytes_of_an_onnx_model_load(source, kind):
    model = graphrt.load(kind(source.SerializeToString()))
    assert model.run({"x": np.float32([[1, 2]])})["y"].tolist() == [[2, 6]]


@pytest.mark.parametrize("data", [b"", b"model.onnx", b"\x08\x08\x3a\xff\x01"])
def test_other_bytes_are_refused(data):
    with pytest.raises(GraphrtError, match="not an ONNX model"):
        graphrt.load(data)
