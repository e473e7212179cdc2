"""The .grt file: one msgpack map that ends with its own checksum. docs/formats.md specifies it."""

import math
import os
from collections.abc import Sized
from typing import Any, NamedTuple, TypeVar

import msgpack
import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats.durable import drafting, refuse_replacing
from graphrt.formats.reading import HEAD, PathLike, damaged, kind_of, read_head, reading, target_of, too_new, wrong_kind
from graphrt.formats.system import folder_lock
from graphrt.ir import DTYPES, Input, Op, Output, Param, Program, Tensor, TensorType, dtype_name, verify
from graphrt.ir.program import PRIVATE
from graphrt.ir.verify import MAX_NESTING, MAX_OPS, MAX_RANK

VERSION = 1
MAX_BYTES = 2**31
MAX_ITEMS = 20_000_000  # Bounds the memory that a small file can ask for: one byte can stand for an empty map.
MAX_LIST_NESTING = 8
_CHECKSUM_BYTES = 16

T = TypeVar("T")


class Binding(NamedTuple):
    """The checkpoint that holds a model's weights: its name in the same folder, and its header's checksum."""

    file: str
    checksum: str


def save_program(program: Program, path: PathLike) -> None:
    """Write `program`, without weights. Over a saved model, it takes the old program's place and keeps its weights."""
    refuse_replacing(path, ".grt")
    target = target_of(path)
    verify(program)
    with drafting(path) as draft, folder_lock(target.parent):
        draft.file.write(encode(program, _kept_binding(program, path) if target.exists() else None, path))
        draft.sync()
        draft.publish(target)


def _kept_binding(program: Program, path: PathLike) -> Binding | None:
    if (binding := binding_in(read_head(path))) is None:
        return None
    try:
        saved = load_program(path)
    except GraphrtError:  # Saving again is how a damaged program is mended. Loading checks that the weights fit.
        return binding if program.params else None
    if {name: type_ for name, type_, _ in saved.params} != {name: type_ for name, type_, _ in program.params}:
        raise GraphrtError(
            f"Cannot write {path}: it is a saved model, and its weights, {binding.file}, do not fit this program. "
            "Choose another name, or replace both with graphrt.Model(program, params).save(path)."
        )
    return binding


def load_program(path: PathLike) -> Program:
    """Read and verify a program, or the program of a saved model."""
    return read_program_file(path)[0]


def read_program_file(path: PathLike) -> tuple[Program, Binding | None]:
    with reading(path) as file:
        _check_start(file.read(HEAD), path)
        _check_size(os.fstat(file.fileno()).st_size, path)
        file.seek(0)
        return decode(file.read(), path)


def binding_in(head: bytes) -> Binding | None:
    """The binding, from a file's first bytes alone and unverified. None for a file of any other kind."""
    try:
        return _binding(_leading_fields(head, 3).get("checkpoint")) if kind_of(head) == "program" else None
    except GraphrtError:
        return None


def encode(program: Program, binding: Binding | None, path: PathLike) -> bytes:
    verify(program)
    try:
        fields = {
            "format": "graphrt",
            "version": VERSION,
            "checkpoint": binding,
            "program": _pack_program(program),
            "checksum": bytes(_CHECKSUM_BYTES),
        }
        data = msgpack.packb(fields)[:-_CHECKSUM_BYTES]
        data += xxhash.xxh3_128_digest(data)
    except (ValueError, OverflowError, TypeError) as error:
        raise GraphrtError(f"Cannot write {path}: the program holds a value that msgpack cannot: {error}.") from error
    decode(data, path)  # Never write a file that would be refused.
    return data


def decode(data: bytes, path: PathLike) -> tuple[Program, Binding | None]:
    _check_start(data[:HEAD], path)
    _check_size(len(data), path)
    if xxhash.xxh3_128_digest(memoryview(data)[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        raise damaged(path, "it was truncated or changed, and does not match its checksum")
    try:
        fields = _expect(_unpack(data), dict, "the file")
        program = _program(fields.get("program"), 0)
        verify(program)
        return program, _binding(fields.get("checkpoint"))
    except GraphrtError as error:
        raise GraphrtError(f"{path} is not a valid program. {error}") from error


def _check_start(head: bytes, path: PathLike) -> None:
    if kind_of(head) != "program":
        raise wrong_kind(path, head, "a graphrt program")
    version = _leading_fields(head, 2).get("version")
    if type(version) is not int or version < 1:
        raise damaged(path, "it has no format version")
    if version > VERSION:
        raise too_new(path, version, VERSION)


def _check_size(size: int, path: PathLike) -> None:
    if size > MAX_BYTES:
        raise GraphrtError(
            f"{path} takes {size:,} bytes, and the limit for a program is {MAX_BYTES:,}. "
            "Declare large tensors as parameters, not constants."
        )


def _leading_fields(head: bytes, count: int) -> dict[str, Any]:
    unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=HEAD)
    unpacker.feed(head)
    try:
        unpacker.read_map_header()
        return {unpacker.unpack(): unpacker.unpack() for _ in range(count)}
    except (ValueError, TypeError, msgpack.UnpackException):
        return {}


def _unpack(data: bytes) -> Any:
    items = 0

    def count(container: Sized) -> Sized:
        nonlocal items
        items += len(container) + 1
        if items > MAX_ITEMS:
            raise GraphrtError(f"It holds more than the limit of {MAX_ITEMS:,} names, numbers and lists.")
        return container

    try:
        # msgpack allocates a list from its declared length, so first check that the lengths are all real.
        scanner = msgpack.Unpacker(max_buffer_size=len(data))
        scanner.feed(data)
        scanner.skip()
        del scanner
        limits = {"max_array_len": MAX_OPS, "max_map_len": MAX_OPS, "max_ext_len": 0}
        return msgpack.unpackb(data, use_list=False, list_hook=count, object_hook=count, **limits)
    except (ValueError, msgpack.UnpackException) as error:
        raise GraphrtError(
            f"Its msgpack is malformed, nested too deep, or has a list past the limit of {MAX_OPS:,} ops or items "
            f"({str(error) or type(error).__name__})."
        ) from error


def _pack_program(program: Program) -> dict[str, Any]:
    about = [pair for pair in program.about if pair != PRIVATE]
    return {
        "inputs": [(name, _pack_type(type_)) for name, type_ in program.inputs],
        "params": [(name, _pack_type(type_), bool(trainable)) for name, type_, trainable in program.params],
        "ops": [
            (op.kind, op.inputs, op.outputs, {name: _pack_value(value) for name, value in op.attrs.items()}, op.origin)
            for op in program.ops
        ],
        "outputs": [(name, value, _pack_type(type_)) for name, value, type_ in program.outputs],
        "overrides": [(name, _pack_type(type_)) for name, type_ in program.overrides],
        **{key: pairs for key, pairs in (("metadata", program.metadata), ("about", about)) if pairs},
    }


def _pack_type(type_: TensorType) -> tuple[Any, ...]:
    fields = type_.shape, type_.dtype, bool(type_.sequence), bool(type_.optional)
    return (*fields, type_.keys) if type_.keys else fields


def _pack_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"tensor": (value.dtype, value.shape, value.data)}
    if isinstance(value, Program):
        return {"program": _pack_program(value)}
    if isinstance(value, tuple):
        return [_pack_value(item) for item in value]
    return math.nan if value != value else value  # Programs that differ only in a NaN's sign are equal.


def _expect(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise GraphrtError(f"Expected a {kind.__name__} for {what}, but found a {type(value).__name__}.")
    return value


def _record(value: Any, what: str, *kinds: type | None) -> tuple[Any, ...]:
    """`value` as a list with one field for each of `kinds`. None takes any kind."""
    if len(_expect(value, tuple, what)) != len(kinds):
        raise GraphrtError(f"Expected {len(kinds)} fields in {what}, but found {len(value)}.")
    for field, kind in zip(value, kinds, strict=True):
        if kind is not None and type(field) is not kind:
            raise GraphrtError(f"Expected a {kind.__name__} in {what}, but found a {type(field).__name__}.")
    return value


def _binding(value: Any) -> Binding | None:
    if value is None:
        return None
    file, checksum = _record(value, "the checkpoint's name", str, str)
    if file in ("", ".", "..") or any(character in file for character in "/\\\0"):
        raise GraphrtError(f"It names the checkpoint {file!r}, which is not a file in its own folder.")
    return Binding(file, checksum)


def _program(value: Any, depth: int) -> Program:
    if depth > MAX_NESTING:
        raise GraphrtError(f"Its sub-programs are nested deeper than the limit of {MAX_NESTING}.")
    fields = {"metadata": (), "about": (), **_expect(value, dict, "a program")}

    def records(key: str, *kinds: type) -> list[tuple[Any, ...]]:
        what = f"an entry of {key!r}"
        return [_record(item, what, *kinds) for item in _expect(fields.get(key), tuple, repr(key))]

    return Program(
        tuple(Input(name, _type(type_)) for name, type_ in records("inputs", str, tuple)),
        tuple(Param(name, _type(type_), trainable) for name, type_, trainable in records("params", str, tuple, bool)),
        tuple(_op(record, depth) for record in records("ops", str, tuple, tuple, dict, str)),
        tuple(Output(name, source, _type(type_)) for name, source, type_ in records("outputs", str, str, tuple)),
        tuple(Input(name, _type(type_)) for name, type_ in records("overrides", str, tuple)),
        tuple(records("metadata", str, str)),
        tuple(records("about", str, str)),
    )


def _type(value: tuple[Any, ...]) -> TensorType:
    shape, dtype, sequence, optional, *keys = _record(
        value, "a type", None, None, bool, bool, *[str] * (len(value) > 4)
    )
    if shape is not None and not all(n is None or type(n) in (int, str) for n in _expect(shape, tuple, "a shape")):
        raise GraphrtError("A shape holds something other than sizes and names.")
    return TensorType(shape, None if dtype is None else _expect(dtype, str, "a dtype"), sequence, optional, *keys)


def _op(record: tuple[Any, ...], depth: int) -> Op:
    kind, inputs, outputs, attrs, origin = record
    if kind.startswith("_"):
        raise GraphrtError(f"It holds the op {kind!r}. Names that start with _ are the optimiser's, and are not saved.")
    for name in (*inputs, *outputs, *attrs):
        _expect(name, str, "a name in an op")
    return Op(kind, inputs, outputs, {name: _value(value, depth, 0) for name, value in attrs.items()}, origin)


def _value(value: Any, depth: int, lists: int) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is tuple and lists < MAX_LIST_NESTING:
        return tuple(_value(item, depth, lists + 1) for item in value)
    if type(value) is dict and value.keys() == {"tensor"}:
        return _tensor(*_record(value["tensor"], "a tensor", str, tuple, bytes))
    if type(value) is dict and value.keys() == {"program"} and not lists:
        return _program(value["program"], depth + 1)
    raise GraphrtError(
        "An attribute must be a program, or numbers, strings and tensors in lists "
        f"nested up to {MAX_LIST_NESTING} deep, but one holds a {type(value).__name__}."
    )


def _tensor(dtype: str, shape: tuple[Any, ...], data: bytes) -> Tensor:
    if len(shape) > MAX_RANK or not all(type(n) is int and n >= 0 for n in shape):
        raise GraphrtError(f"A constant's shape is not a list of up to {MAX_RANK} sizes.")
    itemsize = DTYPES[dtype_name(dtype)].itemsize
    is_whole = dtype == "string" or math.prod(shape) * itemsize == len(data)
    if not is_whole or math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise GraphrtError(f"A constant of type {TensorType(shape, dtype)} holds {len(data):,} bytes.")
    tensor = Tensor(dtype, shape, data)
    if dtype == "string":
        _ = tensor.array  # Decoding checks the lengths and the text.
    return tensor
