import gc

import onnx
import pytest

import graphrt
from graphrt.convert.onnx.nodes import PlainNode
from graphrt.garbage import collection_paused


def test_pauses_nest():
    with collection_paused():
        with collection_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.parametrize("enabled", [True, False])
def test_loading_leaves_the_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(graphrt.GraphrtError):
            graphrt.load(b"not a model")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_parsed_file_does_not_wait_for_the_collector():
    text = '<ir_version: 9, opset_import: ["": 18]> g(float[2] x) => (float[2] y) {y = Neg(x)}'
    data = onnx.parser.parse_model(text).SerializeToString()
    with collection_paused():
        before = sum(type(item) is PlainNode for item in gc.get_objects())
        graphrt.load(data)
        assert sum(type(item) is PlainNode for item in gc.get_objects()) == before
