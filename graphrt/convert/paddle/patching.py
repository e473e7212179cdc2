"""Apply a `Resizing` to the files of a Paddle model. What it does not concern stays as it is."""

import json
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from graphrt.convert.paddle import proto
from graphrt.convert.paddle.graph import Format
from graphrt.convert.paddle.pir import value_names
from graphrt.convert.paddle.resized import Resizing
from graphrt.convert.paddle.weights import Record

_CLASS_LIST = re.compile(
    r"^(?P<indent> *)(?P<key>character_dict|label_list):[^\n]*\n?(?:(?P=indent) *-(?: [^\n]*)?(?:\n|$))*", re.MULTILINE
)


def patched_program(data: bytes, format_: Format, resizing: Resizing) -> bytes:
    return _patched_pir(data, resizing) if format_ == "pir" else _patched_legacy(data, resizing)


def record_header(record: Record, shape: tuple[int, ...]) -> bytes:
    """What precedes a tensor's data in a weights file."""
    description = proto.parse("TensorDesc", b"")
    description.dtype = next(code for code, name in proto.DTYPE_CODES.items() if name == record.dtype.name)
    description.dims.extend(shape)
    data = description.SerializeToString()
    return struct.pack("<IQII", 0, 0, 0, len(data)) + data


def patched_settings(text: str, metadata: Mapping[str, str], *, clear: bool) -> tuple[str, list[str]]:
    """A YAML file of Paddle's toolkits with the classes in `metadata`, and its lists of classes that this lacks.

    With `clear`, those are emptied.
    """
    lists, unknown = {}, []
    if "character" in metadata:
        lists["character_dict"] = metadata["character"].removesuffix("\n").split("\n")
    with suppress(KeyError, TypeError, ValueError):
        lists["label_list"] = list(json.loads(metadata["labels"]))

    def listed(match: re.Match[str]) -> str:
        indent, key = match["indent"], match["key"]
        if key not in lists:
            unknown.append(key)
            return f"{indent}{key}: []\n" if clear else match[0]
        return f"{indent}{key}:\n" + "".join(f"{indent}- {_quoted(str(item))}\n" for item in lists[key])

    return _CLASS_LIST.sub(listed, text), unknown


def _quoted(text: str) -> str:
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text) + '"'


def _patched_legacy(data: bytes, resizing: Resizing) -> bytes:
    """Protobuf keeps the fields that our messages do not list."""
    program = proto.parse("Program", data)
    block = program.blocks[0]
    for var in block.vars:
        dims = var.type.dense.tensor.dims
        if (new := resizing.dims(var.name, list(dims))) != list(dims):
            dims[:] = new
    makers = {name: op for op in block.ops for slot in op.outputs for name in slot.variables}
    for result, attribute, index, value in resizing.literals:
        for attr in makers[result].attrs:
            if attr.name == attribute and index is not None:
                (attr.ints or attr.longs)[index] = value
            elif attr.name == attribute and attr.HasField("scalar"):
                setattr(attr.scalar, "i" if attr.scalar.kind == 2 else "r", value)
            elif attr.name == attribute:
                setattr(attr, "d" if attr.HasField("d") else "f", value)
            elif attr.name == "str_value" and attr.s:
                attr.s = str(value).encode()
    return program.SerializeToString()


def _patched_pir(data: bytes, resizing: Resizing) -> bytes:
    document = json.loads(data)
    names = value_names(document)
    makers, types = dict[str, Any](), dict[int, Any]()
    for op in document["program"]["regions"][0]["blocks"][0]["ops"]:
        for result in _results(op):
            name = names.get(op["I"][0]["%"] if op["#"] == "1.fetch" else result["%"], "")
            makers.setdefault(name, op)
            if result["TT"]["#"] == "0.t_dtensor":
                result["TT"]["D"][1] = resizing.dims(name, result["TT"]["D"][1])
            elif op["#"] == "0.combine":  # A list, such as a concat's operand, repeats the types of its items.
                result["TT"]["D"] = [types[item["%"]] for item in op["I"]]
            types[result["%"]] = result["TT"]
    for name, attribute, index, value in resizing.literals:
        holder = next(attr["AT"] for attr in makers[name]["A"] if attr["N"] == attribute)
        if index is not None:
            holder = holder["D"][index]
        if holder["#"] == "1.a_scalar":
            holder["D"][1] = type(holder["D"][1])(value)
        else:
            holder["D"] = type(holder["D"])(value)
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


def _results(op: Any) -> Iterator[Any]:
    yield from [op["O"]] if op["#"] == "p" else op["O"]
