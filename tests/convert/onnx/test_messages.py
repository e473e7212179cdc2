"""Our own reading of ONNX's messages, against the `onnx` package's."""

import io
import random

import onnx

from graphrt.convert.onnx import messages, wire


def assert_same(ours, theirs):
    for name, kind, repeated in set(ours.FIELDS.values()):
        found, wanted = getattr(ours, name), getattr(theirs, name)
        if isinstance(found, wire.OnDisk):
            found = ours.origin[0].read(found.offset, found.offset + found.length)
        assert repeated or ours.HasField(name) == theirs.HasField(name), name
        if kind in messages.CLASSES:
            for pair in zip(found, wanted, strict=True) if repeated else [(found, wanted)] * ours.HasField(name):
                assert_same(*pair)
        elif repeated or not hasattr(wanted, "SerializeToString"):
            assert (list(found) == list(wanted)) if repeated else found == wanted, name


def fill(message, rng, depth):
    """Give any fields, those that we pass over too, values of any size."""
    for field in rng.sample(list(message.DESCRIPTOR.fields), min(9, len(message.DESCRIPTOR.fields))):
        if field.message_type:
            for _ in range(rng.randrange(3) if depth else 0):
                inner = getattr(message, field.name)
                fill(inner.add() if field.is_repeated else inner, rng, depth - 1)
        elif field.is_repeated:
            count = rng.choice([1, 3, 64, 65, 200])
            getattr(message, field.name).extend(value_for(field, rng, 9) for _ in range(count))
        else:
            setattr(message, field.name, value_for(field, rng, rng.choice([0, 5, 200, 20000])))


def value_for(field, rng, length):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        return rng.randbytes(length) if field.type == field.TYPE_BYTES else rng.choice("aé重") * length
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.gauss(0, 1)
    bits = {field.TYPE_INT32: 31, field.TYPE_UINT64: 64}.get(field.type, 63)
    return rng.getrandbits(rng.randrange(bits + 1)) * (1 if bits == 64 else rng.choice([1, -1]))


def test_messages_are_read_as_protobuf_reads_them():
    rng = random.Random(0)
    for _ in range(40):
        parts = [onnx.ModelProto(), onnx.ModelProto()]  # Messages that follow each other are merged.
        for part in parts:
            fill(part, rng, 1), fill(part.graph, rng, 3)
        data = b"".join(part.SerializeToString() for part in parts)
        for source in (data, io.BytesIO(data)):
            assert_same(wire.parse(source, len(data)), onnx.ModelProto.FromString(data))


def test_the_codes_are_those_of_onnx():
    assert all(onnx.TensorProto.DataType.Name(code) == name for code, name in enumerate(messages.ELEMENT_TYPES))
    assert {0, *messages.ATTRIBUTE_FIELDS} == set(onnx.AttributeProto.AttributeType.values())
