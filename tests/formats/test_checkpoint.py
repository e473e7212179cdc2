import json
import weakref
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from graphrt.errors import GraphrtError
from graphrt.formats import checkpoint, checkpoint_header
from graphrt.formats.checkpoint import read_checkpoint, read_header, save_combine
from graphrt.ir import DTYPES
from tests.formats.samples import every_dtype, names_in, raw_checkpoint, same

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
LIBRARY_DTYPES = [name for name in DTYPES if DTYPES[name].isbuiltin == 1 and name not in ("complex128", "string")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize("mmap", [False, True])
def test_every_dtype_and_layout_comes_back_bit_for_bit(path, mmap):
    params = every_dtype() | {
        "scalar": np.float32(3),
        "complex scalar": np.complex128(1 - 2j),
        "empty": np.zeros((0, 3), np.complex128),
        "transposed": GRID.T,
        "strided": GRID[::-2, ::3],
        "broadcast": np.broadcast_to(np.int16(7), (32, 2)),
        "jax": jnp.arange(32, dtype=jnp.bfloat16),
        "list": [2**40 + 1, -1],
        '"é\\\n': GRID,
        "": GRID,
    }
    save_combine(params, path)
    loaded = read_checkpoint(path, mmap=mmap)
    assert same(loaded, params)
    for array in loaded.values():
        assert array.flags.writeable != mmap
        assert array.size == 0 or array.ctypes.data % 64 == 0


def test_big_endian_arrays_keep_their_values(path):
    save_combine({"w": GRID.astype(">f4")}, path)
    assert same(read_checkpoint(path), {"w": GRID})


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("params", [{}, {"empty": np.zeros(0)}])
def test_a_checkpoint_may_hold_no_data(path, params, mmap):
    save_combine(params, path)
    assert same(read_checkpoint(path, mmap=mmap), params)


def test_the_header_has_room_for_the_longest_entries(path):
    shape = (0, *[10] * 17, *[1] * 14)
    params = {str(n): np.zeros(shape, every_dtype()["float4_e2m1fn"].dtype) for n in range(50)}
    save_combine(params, path)
    assert read_header(path).tensors["7"].shape == shape


def test_mmap_copies_nothing_that_follows_an_odd_sized_tensor(path):
    save_combine({"odd": np.ones(3, np.int8), "w": np.ones(1024, np.float32)}, path)
    header = read_header(path)
    assert (header.size + header.tensors["w"].offset) % 64 == 0


def test_odd_sized_tensors_past_the_memory_budget_are_written_at_once(path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MOST_HELD", 10)
    save_combine(every_dtype(), path)
    assert same(read_checkpoint(path, mmap=True), every_dtype())


def test_a_subset_comes_in_the_order_asked_and_reads_nothing_else(path):
    save_combine({"a": GRID, "b": GRID + 1, "c": GRID + 2}, path)
    path.write_bytes(path.read_bytes().replace((GRID + 1).tobytes(), bytes(GRID.nbytes)))
    assert same(read_checkpoint(path, ["c", "a"]), {"c": GRID + 2, "a": GRID})
    assert same(read_checkpoint(path, "a"), {"a": GRID})
    for mmap in (False, True):
        with pytest.raises(GraphrtError, match="weights.safetensors is damaged: the data of tensor 'b'"):
            read_checkpoint(path, mmap=mmap)


def test_an_unknown_name_gets_a_suggestion(path):
    save_combine({"weight": GRID}, path)
    with pytest.raises(GraphrtError, match="no tensor named 'wieght'. Did you mean 'weight'"):
        read_checkpoint(path, ["wieght"])


def test_one_tensor_is_in_memory_at_a_time(path):
    made = []

    class OnDemand(Mapping):
        def __iter__(self):
            return iter("abc")

        def __len__(self):
            return 3

        def __getitem__(self, name):
            array = np.full(64, ord(name))
            place(name, array)
            return array

    def place(name, array):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(array))
        return chr(array[0])

    save_combine(OnDemand(), path)
    assert read_checkpoint(path, place=place) == {"a": "a", "b": "b", "c": "c"}
    assert len(made) == 6


@pytest.mark.parametrize("mmap", [False, True])
def test_tensors_read_by_threads_keep_their_order_and_are_verified(path, monkeypatch, mmap):
    monkeypatch.setattr(checkpoint, "_MOST_HELD", 2 * 2**20)
    rng = np.random.default_rng(0)
    sizes = [3 * 2**20, 64, 2**20, 2**19, 64, 2**20, 2**20 + 64]
    params = {f"w{n}": rng.integers(0, 256, size, np.uint8) for n, size in enumerate(sizes)}
    save_combine(params, path)
    loaded = read_checkpoint(path, reversed(params), mmap=mmap)
    assert list(loaded) == list(reversed(params))
    assert all(np.array_equal(loaded[name], params[name]) for name in params)

    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(GraphrtError, match="tensor 'w6' does not match"):
        read_checkpoint(path, mmap=mmap)


def test_the_header_alone_gives_types_and_metadata(path):
    save_combine({"z": np.zeros(2, np.complex128), "a": GRID}, path, metadata={"step": "7", "note": "é"})
    header = read_header(path)
    assert [f"{name}: {entry.type}" for name, entry in header.tensors.items()] == [
        "z: complex128[2]",
        "a: float32[4, 6]",
    ]
    assert header.metadata == {"step": "7", "note": "é"}


def test_a_mapped_checkpoint_survives_being_saved_over(path):
    save_combine({"w": np.arange(4096)}, path)
    mapped = read_checkpoint(path, mmap=True)
    save_combine({"w": mapped["w"][::-1]}, path)
    assert same(mapped, {"w": np.arange(4096)})
    assert same(read_checkpoint(path), {"w": np.arange(4096)[::-1]})


def test_the_library_reads_ours(path):
    params = every_dtype() | {"transposed": GRID.T, "scalar": np.array(1.5)}
    save_combine(params, path, metadata={"step": "7"})
    assert {name: bytes(item["data"]) for name, item in safetensors.deserialize(path.read_bytes())} == {
        name: array.tobytes() for name, array in params.items()
    }
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["step"] == "7"
        names = [*LIBRARY_DTYPES, "bfloat16", "transposed", "scalar"]
        assert same({name: file.get_tensor(name) for name in names}, {name: params[name] for name in names})
        assert file.get_tensor("complex128").shape == (2, 3, 2)


@pytest.mark.parametrize("mmap", [False, True])
def test_we_read_the_librarys(path, mmap):
    narrow = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
    params = {name: every_dtype()[name] for name in LIBRARY_DTYPES + narrow} | {"empty": np.zeros((2, 0))}
    safetensors.numpy.save_file(params, path, metadata={"format": "np"})
    assert same(read_checkpoint(path, list(params), mmap=mmap), params)
    assert read_header(path)[1:3] == ({"format": "np"}, None)


def test_the_checksums_survive_a_rewrite_by_the_library(path):
    save_combine({"b": np.ones(3, np.int8), "a": GRID}, path)
    checksum = read_header(path).checksum
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(read_checkpoint(path), path, metadata)
    assert read_header(path).checksum == checksum
    assert same(read_checkpoint(path, "a"), {"a": GRID})


@pytest.mark.parametrize("change", [{"a": GRID + 1}, {"a": GRID[:1]}, {"a": GRID.astype("f2")}, {"new": GRID}])
def test_a_file_that_the_library_changed_says_so_and_how_to_open_it(path, change):
    save_combine({"b": np.ones(3, np.int8), "a": GRID}, path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(changed := read_checkpoint(path) | change, path, metadata)
    with pytest.raises(GraphrtError, match="saved again by another program.*without the metadata keys") as caught:
        read_checkpoint(path)
    assert "damaged" not in str(caught.value)
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), new_path := path.with_name("new"))
    assert same(read_checkpoint(new_path, list(changed)), changed)


@pytest.mark.parametrize("space", [b" ", b"\r\n\t", b" " * 2000], ids=len)
def test_a_header_may_start_with_whitespace(path, space):
    path.write_bytes(raw_checkpoint(space + json.dumps({"a": tensor()}).encode(), b"\1\2\3\4"))
    assert same(read_checkpoint(path), safetensors.numpy.load_file(path))


@pytest.mark.parametrize(("code", "size"), [("F4", 4), ("F6_E2M3", 6), ("NEWER", 5)])
def test_a_tensor_of_an_unknown_dtype_stops_only_those_who_ask_for_it(path, code, size):
    header = {"odd": tensor(dtype=code, shape=[8], offsets=[0, size]), "a": tensor(offsets=[size, size + 4])}
    path.write_bytes(raw_checkpoint(header, bytes(size) + b"\1\2\3\4"))
    assert read_checkpoint(path, ["a"])["a"].tolist() == [1, 2, 3, 4]
    for names in (None, ["a", "odd"]):
        with pytest.raises(GraphrtError, match=f"'odd' the dtype '{code}'.*give their names"):
            read_checkpoint(path, names)


@pytest.mark.parametrize(
    ("params", "metadata", "message"),
    [
        ([GRID], None, "expected {name: array}"),
        ({1: GRID}, None, "1 cannot name a tensor"),
        ({"\ud800": GRID}, None, "cannot name a tensor"),
        ({"__metadata__": GRID}, None, "cannot name a tensor"),
        ({"a": GRID, "layer": {"w": GRID}}, None, "'layer' is a dict"),
        ({"text": "abc"}, None, "'text' is a str"),
        ({"ragged": [[1], [1, 2]]}, None, "'ragged' is a list"),
        ({"deep": np.zeros((1,) * 33)}, None, "the limit is 32"),
        ({}, {"step": 7}, "must be strings"),
        ({}, {"graphrt.version": "7"}, "reserved"),
        ({}, "step", "metadata is"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(path, params, metadata, message):
    save_combine({"old": GRID}, path)
    with pytest.raises(GraphrtError, match=message):
        save_combine(params, path, metadata=metadata)
    assert list(read_checkpoint(path)) == ["old"]
    assert names_in(path.parent) == [path.name]


def tensor(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": tensor(shape=[5])}, r"'a' is uint8\[5\], but is given 4 bytes"),
        ({"a": tensor(shape=[-4])}, "'a' has no valid shape"),
        ({"a": tensor(shape=[4.0])}, "'a' has no valid shape"),
        ({"a": tensor(shape=[1] * 70 + [4])}, "'a' has no valid shape"),
        ({"a": tensor(offsets=[0])}, "'a' has no valid shape and offsets"),
        ({"a": tensor(), "b": tensor(shape=[0, 2**62, 2**62], offsets=[4, 4])}, "'b' is uint8"),
        ({"a": tensor(dtype="F6_E2M3")}, "'a' the dtype 'F6_E2M3'"),
        ({"a": 3}, "'a' has no dtype"),
        ({"a": tensor(), "b": tensor()}, "'b' starts at byte 0"),
        ({"a": tensor(shape=[3], offsets=[1, 4])}, "'a' starts at byte 1"),
        ({"a": tensor(shape=[3], offsets=[0, 3])}, "1 bytes after its last tensor"),
        ({"a": tensor(shape=[2**40], offsets=[0, 2**40])}, "truncated"),
        ({"a": tensor(), "__metadata__": {"n": 1}}, "not a map of strings"),
        ({"a": tensor(), "__metadata__": {"graphrt.version": "2"}}, "format version 2, which is newer.*Upgrade"),
        ({"a": tensor(), "__metadata__": {"graphrt.version": "1"}}, "1 tensors but 0 checksums"),
        ({"a": tensor(), "__metadata__": {"graphrt.version": "1", "graphrt.tensors": "0:complex128"}}, "is marked"),
        (b'{"a":%s,"a":%s}' % ((json.dumps(tensor()).encode(),) * 2), "lists 'a' twice"),
        (b'{"a":' + b"[" * 100_000, "not valid JSON"),
        (b'{"\xff":1}', "not valid JSON"),
        (b'{"a":[' + b"[]," * 3_000_000, "limit of 3,000,000 brackets"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_malformed_header_is_refused(path, header, message):
    path.write_bytes(raw_checkpoint(header, bytes(4)))
    with pytest.raises(GraphrtError, match=f"weights.safetensors.*{message}"):
        read_checkpoint(path)


def test_the_header_limit_holds_both_ways(path, monkeypatch):
    save_combine({"w" * 2000: GRID}, path)
    monkeypatch.setattr(checkpoint_header, "MAX_HEADER_BYTES", 1024)
    with pytest.raises(GraphrtError, match="the limit is 1,024"):
        read_checkpoint(path)
    with pytest.raises(GraphrtError, match="limits of 1,024 bytes"):
        save_combine({"w" * 2000: GRID}, path)
