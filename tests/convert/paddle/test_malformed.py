"""Programs that are damaged, unsupported or past a limit."""

import json
import random

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.convert.paddle import graph, import_paddle, importer, pir
from tests.convert.paddle.files import FORMATS, SUFFIXES, copy_of, legacy_op, pir_op, write_legacy, write_pir


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([pir_op("svd", [1], [3]), pir_op("qr", [3], [2])], r"does not support: qr \(1\), svd \(1\)"),
        ([pir_op("relu", [7], [2])], "reads the value 7, which no earlier op defines"),
        ([pir_op("relu", [1], [2]), pir_op("tanh", [1], [2])], "defines the value 2 twice"),
        ([pir_op("relu", [], [2])], "relu op 'relu_2': It lacks its input 'x'"),
        ([pir_op("relu", [1, 1], [2])], "input '1' is not supported"),
        ([pir_op("relu", [1], [2], fuse_bias=True)], "fuse_bias=True is not supported"),
        ([pir_op("transpose", [1], [2])], "lacks the attribute 'perm'"),
        ([pir_op("transpose", [1], [2], perm=[[0]])], r"perm=\[\[0\]\] has the wrong type"),
        ([pir_op("hardshrink", [1], [2], threshold="x")], "threshold='x' has the wrong type"),
        ([pir_op("full", [], [2], value=1, shape_="x")], "shape='x' has the wrong type"),
        ([pir_op("cast", [1], [2], dtype_="pstring")], "not a supported dtype"),
        ([pir_op("grid_sample", [1, 1], [2], mode="cubic")], "mode='cubic' is not supported"),
        ([pir_op("fake_quantize_dequantize_abs_max", [1], [2], bit_length=10**15)], "bit_length=10+ is not supported"),
        ([pir_op("prior_box", [1, 1], [2], min_sizes=[1] * 65, variances=[])], "more than 64 sizes"),
        ([{"#": "1.relu"}], "not a well-formed Paddle program"),
    ],
)
def test_a_faulty_op_is_named(ops, message, tmp_path):
    with pytest.raises(GraphrtError, match=f"m.json.*{message}"):
        graphrt.load(write_pir(tmp_path / "m.json", ops, 2))


def test_json_that_is_not_a_readable_program_says_why(tmp_path):
    with pytest.raises(GraphrtError, match="PIR version 5.*Upgrade graphrt"):
        graphrt.load(write_pir(tmp_path / "m.json", [], 1, version=5))
    for text, message in [('{"a": 1}', "not a Paddle program"), ('{"a": ', "cut short"), ("[" * 10**5, "well-formed")]:
        (tmp_path / "m.json").write_text(text)
        with pytest.raises(GraphrtError, match=message):
            graphrt.load(tmp_path / "m.json")


def test_a_legacy_program_that_cannot_run_says_why(tmp_path):
    path, relu = tmp_path / "m.pdmodel", legacy_op("relu", {"X": "x"}, {"Out": "y"})
    loop = legacy_op("while", {"Condition": "x"}, {}, sub_block=1)
    with pytest.raises(GraphrtError, match="'x' is a LoD tensor"):
        graphrt.load(write_legacy(path, [relu], lod_level=1))
    with pytest.raises(GraphrtError, match="block 1, which is missing or belongs to another op"):
        graphrt.load(write_legacy(path, [relu, loop], [loop]))
    with pytest.raises(GraphrtError, match="The output 'y'"):
        graphrt.load(write_legacy(path, []))


def nested(format_, path, depth):
    if format_ == "legacy":
        branch = {"is_scalar_condition": True}
        blocks = [[legacy_op("conditional_block", {"Cond": "x"}, {}, sub_block=i + 1, **branch)] for i in range(depth)]
        return write_legacy(path, *blocks, [legacy_op("relu", {"X": "x"}, {"Out": "y"})])
    ops, unchanged = [pir_op("relu", [1], [2])], [pir_op("2.yield", [1], [])]
    for i in range(2, depth + 2):
        ops = [pir_op("if", [1], [i + 1], regions=[[*ops, pir_op("2.yield", [i], [])], unchanged])]
    return write_pir(path, ops, depth + 2)


def chain(format_, path, length):
    if format_ == "pir":
        return write_pir(path, [pir_op("relu", [i + 1], [i + 2]) for i in range(length)], length + 1)
    names = ["x", *map(str, range(length - 1)), "y"]
    return write_legacy(path, [legacy_op("relu", {"X": names[i]}, {"Out": names[i + 1]}) for i in range(length)])


@pytest.mark.parametrize("format_", FORMATS)
def test_limits_are_stated_and_programs_within_them_open(format_, tmp_path, monkeypatch):
    path = tmp_path / f"m{SUFFIXES[format_]}"
    assert sum(op.kind == "if" for op in import_paddle(nested(format_, path, 32))[0].walk()) == 32
    with pytest.raises(GraphrtError, match="nested more than 32 deep"):
        import_paddle(nested(format_, path, 33))
    assert len(import_paddle(chain(format_, path, 3000))[0].ops) == 3000  # Deeper than Python's recursion limit.
    monkeypatch.setattr(graph, "MAX_OPS", 2000)
    with pytest.raises(GraphrtError, match="more than 2,000 ops"):
        import_paddle(path)
    with path.open("ab") as file:
        file.truncate(importer.MAX_PROGRAM_BYTES + 1)
    with pytest.raises(GraphrtError, match="larger than 512 MiB"):
        import_paddle(path)


def test_json_that_would_fill_the_memory_is_refused_unparsed(tmp_path):
    (tmp_path / "m.json").write_text("[" + "[]," * pir.MAX_CONTAINERS)
    with pytest.raises(GraphrtError, match="more than 10,000,000 objects and arrays"):
        graphrt.load(tmp_path / "m.json")


@pytest.mark.parametrize("format_", FORMATS)
def test_a_damaged_program_opens_or_raises_our_error(format_, tmp_path):
    path = copy_of(f"cond_while_{format_}", tmp_path / "m") / f"model{SUFFIXES[format_]}"
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        if format_ == "pir":
            document = json.loads(whole)
            container, key = rng.choice(list(places(document)))
            container[key] = rng.choice([None, -1, 0, 3, 2**70, 1e300, "", "x", [], {}, [[-5]], True])
            path.write_text(json.dumps(document))
        else:
            damaged = np.frombuffer(whole, np.uint8).copy()
            damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
            path.write_bytes(damaged)
        try:
            import_paddle(path)
        except GraphrtError as error:
            refused += 1
            assert str(path.parent) in str(error)
    assert refused > 30


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])
