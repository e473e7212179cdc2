"""Paddle files for tests: the stored cases, and small programs of both formats that are written here."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np

from graphrt.convert.paddle import proto

DATA = Path(__file__).parents[2] / "data" / "paddle"
FORMATS = ("legacy", "pir")
SUFFIXES = {"legacy": ".pdmodel", "pir": ".json"}


def arrays(path, kind):
    with np.load(path) as file:
        return {key.partition(".")[2]: file[key] for key in file if key.partition(".")[0] == kind}


def copy_of(case, folder):
    """The case's model, without its expected values."""
    return shutil.copytree(DATA / case, folder, ignore=shutil.ignore_patterns("*.npz"))


def record(array):
    """One float32 tensor as a parameter file holds it. Its dims are below 128."""
    description = bytes([8, 5, *(byte for n in array.shape for byte in (16, n))])
    return struct.pack("<IQII", 0, 0, 0, len(description)) + description + array.astype("<f4").tobytes()


def records(weights):
    return b"".join(record(weights[name]) for name in sorted(weights))


def pir_op(name, inputs, outputs, *, regions=(), shape=(2,), dtype="f32", **attrs):
    type_ = {"#": "0.t_dtensor", "D": [{"#": f"0.t_{dtype}"}, list(shape), "NCHW", [], 0]}
    return {
        "#": name if "." in name else f"1.{name}",
        "A": [{"N": key.rstrip("_"), "AT": {"#": "0.a_any", "D": value}} for key, value in attrs.items()],
        "I": [{"%": id_} for id_ in inputs],
        "O": [{"%": id_, "TT": type_} for id_ in outputs],
    } | ({"regions": [{"blocks": [{"args": [], "ops": ops}]} for ops in regions]} if regions else {})


def write_pir(path, ops, result, version=4):
    """A program whose input "x" is the value 1, and whose output "y" is the value `result`."""
    ops = [pir_op("data", [], [1], name_="x"), *ops, pir_op("fetch", [result], [10**9], name_="y", col=0)]
    program = {"regions": [{"blocks": [{"args": [], "ops": ops}]}]}
    path.write_text(json.dumps({"base_code": {"magic": "pir", "version": version}, "program": program}))
    return path


def legacy_op(type_, inputs, outputs, **attrs):
    return type_, inputs, outputs, attrs


def write_legacy(path, ops, *sub_blocks, weights=(), lod_level=0):
    """A program from "x" to "y", in which every variable is float32[2]."""
    feed, fetch = legacy_op("feed", {}, {"Out": "x"}, col=0), legacy_op("fetch", {"X": "y"}, {}, col=0)
    program, names = proto.parse("Program", b""), set()
    for block_ops in ([feed, *ops, fetch], *sub_blocks):
        block = program.blocks.add()
        for type_, inputs, outputs, attrs in block_ops:
            op = block.ops.add(type=type_)
            for slots, given in ((op.inputs, inputs), (op.outputs, outputs)):
                names.update(given.values())
                for slot, name in given.items():
                    slots.add(name=slot, variables=[name])
            for name, value in attrs.items():
                code, field = {int: (0, "i"), float: (1, "f"), bytes: (2, "s"), bool: (6, "b")}[type(value)]
                op.attrs.add(name=name, type=code, **{field: value})
    for name in sorted(names):
        dense = {"tensor": {"dtype": 5, "dims": [2]}, "lod_level": lod_level}
        program.blocks[0].vars.add(name=name, persistable=name in weights, type={"kind": 7, "dense": dense})
    path.write_bytes(program.SerializeToString())
    return path


WEIGHTS = {"w_2": np.float32([1, 2]), "w_10": np.float32([30, 40])}  # In a file, w_10 comes first.


def write_fluid(folder, combined=None):
    """A Paddle 1.x folder for x * w_2 + w_10, with a file for each weight unless `combined` names one for all."""
    folder.mkdir()
    ops = [
        legacy_op("elementwise_mul", {"X": "x", "Y": "w_2"}, {"Out": "t"}),
        legacy_op("elementwise_add", {"X": "t", "Y": "w_10"}, {"Out": "y"}),
    ]
    write_legacy(folder / "__model__", ops, weights=WEIGHTS)
    files = {combined: records(WEIGHTS)} if combined else {name: record(value) for name, value in WEIGHTS.items()}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder
