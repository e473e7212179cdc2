"""Our own description of ONNX's messages, against the `onnx` package's."""

import subprocess
import sys
from pathlib import Path

import onnx

from graphrt.convert.onnx import messages, registry


def test_every_field_is_as_in_onnx():
    seen = set()

    def compare(ours, theirs):
        seen.add((ours.name, theirs.full_name))
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (other.number, other.is_repeated)
            alike = {field.TYPE_INT32: field.TYPE_ENUM, field.TYPE_BYTES: field.TYPE_MESSAGE}
            assert other.type in (field.type, alike.get(field.type))
            if field.message_type and (field.message_type.name, other.message_type.full_name) not in seen:
                compare(field.message_type, other.message_type)

    compare(messages.CLASSES["ModelProto"].DESCRIPTOR, onnx.ModelProto.DESCRIPTOR)
    assert {name for name, _ in seen} == set(messages.CLASSES)
    assert all(onnx.TensorProto.DataType.Name(code) == name for code, name in enumerate(messages.ELEMENT_TYPES))
    assert {0, *messages.ATTRIBUTE_FIELDS} == set(onnx.AttributeProto.AttributeType.values())


def test_every_family_is_listed_and_no_op_is_in_two():
    files = {path.stem for path in Path(registry.__file__).with_name("lowerings").glob("[a-z]*.py")}
    assert set(registry.FAMILIES) == files
    for versions in registry.all_lowerings().values():
        assert len({item.function.__module__ for item in versions}) == 1


def test_reading_a_file_imports_only_what_it_needs():
    code = "import sys, graphrt; graphrt.load(sys.argv[1]); print(*sys.modules)"
    case = Path(__file__).parents[2] / "data" / "onnx" / "softmax_opset11"
    modules = subprocess.run([sys.executable, "-c", code, case], capture_output=True, check=True).stdout.split()
    assert b"graphrt.convert.onnx.lowerings.norm" in modules
    assert not {b"onnx", b"graphrt.convert.onnx.lowerings.fused"} & set(modules)
