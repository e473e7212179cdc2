"""Programs and weights for the format tests. Nothing here imports JAX, so a child process starts quickly."""

import json

import numpy as np
import xxhash

from graphrt.formats.bundle import load_model
from graphrt.ir import DTYPES, Builder


def every_dtype():
    """Arbitrary bytes in each dtype, so that NaN payloads and signed zeros are covered."""
    params = {}
    for name, dtype in DTYPES.items():
        if name == "string":
            continue
        bits = 1 if name == "bool" else 2 if name.endswith("int2") else 4 if "int4" in name or "float4" in name else 8
        data = (np.arange(6 * dtype.itemsize) * 37 + 11) % 2**bits
        params[name] = data.astype(np.uint8).view(dtype).reshape(2, 3)
    return params


def same(found, expected):
    """Whether the names, their order, the shapes, the dtypes and the bits all agree."""
    return [_content(*item) for item in found.items()] == [_content(*item) for item in expected.items()]


def _content(name, value):
    array = np.asarray(value)
    return name, array.shape, array.dtype, array.tobytes()


def branching_program():
    def branch(kind):
        b = Builder()
        b.output("z", b.op(kind, b.input("x"), b.constant([1.5, -2.0, 0.25], "float32")))
        return b.build()

    b = Builder()
    x, flag = b.input("x", ["batch", 3], "float32"), b.input("flag", [], "bool")
    w = b.param("gewicht/é", [3], "float32")
    b.param("steps", [], "int64")
    b.override(w, [3], "float32")
    b.origin = "layer 1"
    z = b.op("if", flag, b.op("add", x, w, axis=-1), then=branch("add"), otherwise=branch("mul"))
    b.output("y", b.op("cast", z, dtype="float16"), ["batch", None], "float16")
    return b.build()


BRANCHING_PARAMS = {"gewicht/é": np.array([1, 2, 3], np.float32), "steps": np.array(2**40 + 1)}


def numbered_model(number):
    """A model whose program and weights both tell its number."""
    b = Builder()
    b.output(f"y{number}", b.param("w", [4096], "float32"))
    b.param("odd", [3], "int8")
    return b.build(), {"w": np.full(4096, number, np.float32), "odd": np.full(3, number % 100, np.int8)}


def number_of(path):
    """The number of the model at `path`, which must be whole."""
    program, params = load_model(path)
    number = int(program.outputs[0].name[1:])
    assert program == numbered_model(number)[0]
    assert same(params, numbered_model(number)[1])
    return number


def sealed(data):
    return data[:-16] + xxhash.xxh3_128_digest(data[:-16])


def raw_checkpoint(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
