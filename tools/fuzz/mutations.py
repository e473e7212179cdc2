"""Changes to a file's structure, and the checksums that let a changed file through. Random bytes rarely parse."""

import copy
import json
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import msgpack
import onnx
import xxhash

from graphrt.convert.paddle import proto
from graphrt.formats import checkpoint_header

INTEGERS = [0, 1, -1, 2, -2, 3, 4, 33, 2**16, 2**24, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e30, 1e-30, math.inf, -math.inf, math.nan]
OTHERS = [None, True, "", "x", "\0", "../x", [], {}, [[]], [-1], [0, 2**62]]


def program(data: bytes, rng: Random) -> bytes:
    return msgpack.packb(_changed_tree(msgpack.unpackb(data), rng))


def sealed_program(data: bytes) -> bytes:
    return data[:-16] + xxhash.xxh3_128_digest(data[:-16])


def checkpoint(data: bytes, rng: Random) -> bytes:
    header, tensors = _split(data)
    return _joined(_changed_tree(header, rng), tensors)


def sealed_checkpoint(data: bytes) -> bytes:
    header, tensors = _split(data)
    fields = dict(header)
    metadata = fields.pop("__metadata__")
    marks = [
        xxhash.xxh3_64_hexdigest(tensors[slice(*fields[name]["data_offsets"])]) + mark[16:]
        for name, mark in zip(sorted(fields), metadata["graphrt.tensors"].split(), strict=True)
    ]
    entries = {name: checkpoint_header._entry(name, field, "") for name, field in fields.items()}
    own = {key: value for key, value in metadata.items() if not key.startswith("graphrt.")}
    checksum = checkpoint_header.make_header(checkpoint_header._with_marks(entries, marks, ""), own, 0).checksum
    metadata |= {"graphrt.tensors": " ".join(marks), "graphrt.checksum": checksum}
    return _joined(header, tensors)


def onnx_model(data: bytes, rng: Random) -> bytes:
    return _changed_message(onnx.ModelProto.FromString(data), rng)


def paddle_legacy(data: bytes, rng: Random) -> bytes:
    return _changed_message(proto.parse("Program", data), rng)


def json_tree(data: bytes, rng: Random) -> bytes:
    return json.dumps(_changed_tree(json.loads(data), rng), separators=(",", ":")).encode()


MUTATIONS: dict[str, Callable[[bytes, Random], bytes]] = {
    "program": program,
    "checkpoint": checkpoint,
    "onnx": onnx_model,
    "paddle-legacy": paddle_legacy,
    "paddle-pir": json_tree,
    "recipe": json_tree,
}
SEALS = {"program": sealed_program, "checkpoint": sealed_checkpoint}


def _split(data: bytes) -> tuple[Any, bytes]:
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def _joined(header: Any, tensors: bytes) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + tensors


def _changed_tree(tree: Any, rng: Random) -> Any:
    """Remove, repeat or replace one item of nested lists and dicts."""
    places, pending = [], [tree]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])
    (holder, key), roll = rng.choice(places), rng.random()
    if roll < 0.1:
        del holder[key]
    elif roll < 0.2 and isinstance(holder, list):
        holder.insert(rng.randint(0, len(holder)), copy.deepcopy(holder[key]))
    elif roll < 0.35:
        holder[key] = rng.choice(rng.choice([INTEGERS, FLOATS, OTHERS, OTHERS]))
    else:
        holder[key] = _another(holder[key], [other[k] for other, k in rng.sample(places, min(50, len(places)))], rng)
    return tree


def _changed_message(root: Any, rng: Random) -> bytes:
    """Clear, extend or replace one field of a protobuf message. Now and then it is one that was not set."""
    messages = list(_messages(root))
    message = rng.choice(messages)
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else message.DESCRIPTOR.fields)
    value, roll = getattr(message, field.name), rng.random()
    peers = [getattr(other, field.name) for other in messages if type(other) is type(message)]
    if field.is_repeated:
        peers = [item for items in peers for item in items]
    if roll < 0.1:
        message.ClearField(field.name)
    elif field.is_repeated and value and roll < 0.3:
        del value[rng.randrange(len(value))]
    elif field.message_type:
        (value.add() if field.is_repeated else value).MergeFromString(rng.choice(peers).SerializeToString())
    elif field.is_repeated and (not value or roll < 0.5):
        value.append(_another(rng.choice(peers or [0, 0.0, "", b""]), peers, rng))
    elif field.is_repeated:
        value[rng.randrange(len(value))] = _another(value[0], peers, rng)
    else:
        setattr(message, field.name, _another(value, peers, rng))
    return root.SerializeToString()


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from _messages(item)


def _another(value: Any, peers: list[Any], rng: Random) -> Any:
    """A value of the same type: an extreme one, a near one, or one that the file has elsewhere."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice(rng.choice([INTEGERS, range(-3, 28), [value - 1, value + 1]]))
    if isinstance(value, float):
        return rng.choice(FLOATS)
    if isinstance(value, bytes) and len(value) >= 8 and rng.random() < 0.5:  # Raw data may be a shape, or axes.
        start = rng.randrange(0, len(value) - 7, 8)
        return value[:start] + rng.choice(INTEGERS).to_bytes(8, "little", signed=True) + value[start + 8 :]
    return copy.deepcopy(rng.choice([type(value)(), *(peer for peer in peers if type(peer) is type(value))]))
