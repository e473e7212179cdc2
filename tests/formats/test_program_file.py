import math
import tracemalloc
from typing import Any

import msgpack
import numpy as np
import pytest

from graphrt.errors import GraphrtError
from graphrt.formats import program_file
from graphrt.formats.program_file import load_program, save_program
from graphrt.ir import Builder
from graphrt.ir.schema import SIGNATURES, Attribute, Signature
from tests.formats.samples import branching_program, every_dtype, names_in, sealed


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.grt"


@pytest.fixture
def holding(monkeypatch):
    """Make a program of one op that holds any attribute."""
    monkeypatch.setitem(SIGNATURES, "hold", Signature("hold", (), {"value": Attribute(Any)}))

    def build(value):
        b = Builder()
        b.output("y", b.op("hold", value=value))
        return b.build()

    return build


def write_edited(path, edit):
    """A file with a valid checksum, as another writer could make it."""
    save_program(branching_program(), path)
    fields = msgpack.unpackb(path.read_bytes())
    edit(fields)
    path.write_bytes(sealed(msgpack.packb(fields)))


def test_a_program_comes_back_equal_and_saves_to_the_same_bytes(path):
    save_program(branching_program(), path)
    first, loaded = path.read_bytes(), load_program(path)
    assert loaded == branching_program()
    assert str(loaded) == str(branching_program())
    save_program(loaded, str(path))
    assert path.read_bytes() == first


def test_the_file_is_one_msgpack_map(path):
    save_program(branching_program(), path)
    fields = msgpack.unpackb(path.read_bytes())
    assert list(fields) == ["format", "version", "checkpoint", "program", "checksum"]
    assert fields["program"]["inputs"][0] == ["x", [["batch", 3], "float32", False, False]]
    assert path.read_bytes() == sealed(path.read_bytes())


def test_every_kind_of_attribute_keeps_its_type_and_bits(path, holding):
    numbers = [None, True, 1, 1.0, -0.0, 0.1, math.inf, math.nan, -(2**63), 2**64 - 1, "é", (), ((1, 2), (3,))]
    program = holding([*numbers, *every_dtype().values(), np.zeros((0, 2))])
    save_program(program, path)
    assert repr(load_program(path).ops[0].attrs["value"][: len(numbers)]) == repr(tuple(numbers))
    assert load_program(path) == program


def test_equal_programs_with_other_nans_give_equal_bytes(path, holding):
    save_program(holding(math.nan), path)
    first = path.read_bytes()
    save_program(holding(-math.nan), path)
    assert path.read_bytes() == first


@pytest.mark.parametrize("value", [2**64, "\ud800", [[[[[[[[[1]]]]]]]]]], ids=["huge", "surrogate", "deep"])
def test_what_could_not_be_read_back_is_not_written(path, holding, value):
    with pytest.raises(GraphrtError, match="m.grt"):
        save_program(holding(value), path)
    assert names_in(path.parent) == []


def test_a_newer_version_asks_for_an_upgrade(path):
    write_edited(path, lambda fields: fields.update(version=2, program="anything"))
    with pytest.raises(GraphrtError, match="m.grt has format version 2, which is newer.*Upgrade graphrt"):
        load_program(path)


def nested(depth):
    program = {"inputs": [], "params": [], "ops": [], "outputs": [], "overrides": []}
    return program if depth == 0 else program | {"ops": [["if", [], [], {"then": {"program": nested(depth - 1)}}, ""]]}


def constant(dtype, shape, data):
    return [["constant", [], ["c"], {"value": {"tensor": [dtype, shape, data]}}, ""]]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ops", None, "Expected a tuple for 'ops'"),
        ("ops", [["add", [], []]], "Expected 5 fields"),
        ("ops", [["add", [1], [], {}, ""]], "a name in an op"),
        ("ops", [["os.system", [], [], {}, ""]], "no op named 'os.system'"),
        ("ops", [["add", ["x", "later"], ["y"], {}, ""]], "reads 'later'"),
        ("ops", [["add", ["x", "x"], ["y"], {"axis": b"1"}, ""]], "holds a bytes"),
        ("ops", constant("float32", [2], b"1234"), "holds 4 bytes"),
        ("ops", constant("float32", [-1, -1], b"1234"), "not a list of up to 32 sizes"),
        ("ops", constant("float32", [0, 2**62], b""), "holds 0 bytes"),
        ("ops", constant("object", [], b"12345678"), "'object' is not a supported dtype"),
        ("ops", nested(40)["ops"], "deeper than the limit of 32"),
        ("ops", [None] * 1_000_001, "limit of 1,000,000 ops"),
        ("inputs", [["x", [[1.5], None, False, False]]], "other than sizes and names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_program_is_refused_despite_its_checksum(path, key, value, message):
    write_edited(path, lambda fields: fields["program"].update({key: value}))
    with pytest.raises(GraphrtError, match=f"m.grt is not a valid program.*{message}"):
        load_program(path)


@pytest.mark.parametrize("name", ["../w.safetensors", "/w.safetensors", "a\\b", "..", ""])
def test_a_checkpoint_outside_the_folder_is_refused(path, name):
    write_edited(path, lambda fields: fields.update(checkpoint=[name, "0"]))
    with pytest.raises(GraphrtError, match="not a file in its own folder"):
        load_program(path)


def test_lists_that_only_claim_to_be_long_allocate_nothing(path):
    start = msgpack.packb({"format": "graphrt", "version": 1, "program": None})[:-1]
    path.write_bytes(sealed(start + b"\xdd\x00\x0f\x00\x00" * 500 + bytes(16)))
    tracemalloc.start()
    with pytest.raises(GraphrtError, match="malformed"):
        load_program(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(("limit", "message"), [("MAX_ITEMS", "limit of 50 names"), ("MAX_BYTES", "program is 50")])
def test_the_limits_hold_both_ways(path, monkeypatch, limit, message):
    save_program(branching_program(), path)
    monkeypatch.setattr(program_file, limit, 50)
    with pytest.raises(GraphrtError, match=message):
        load_program(path)
    with pytest.raises(GraphrtError, match=message):
        save_program(branching_program(), path)
