"""Read the JSON program of Paddle 3.x."""

import json
from typing import Any

from graphrt.convert.paddle.graph import Block, Graph, Node, Weight, check_size, positional
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType

NEWEST_VERSION = 4
MAX_CONTAINERS = 10_000_000
"""JSON objects and arrays, each of which takes a hundred bytes or more once parsed. An op has about 25."""

_ELEMENTS = {
    "bool": "bool",
    "i8": "int8",
    "ui8": "uint8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "f8e4m3fn": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}
# An op whose name ends in "_" writes its first result over its first operand, except for these.
_OVERWRITTEN = {"assign_out_": 1, "where_": 1} | dict.fromkeys(
    ("batch_norm_", "sync_batch_norm_", "rnn_", "share_data_")
)


def read_pir(data: bytes) -> Graph:
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINERS:
        raise GraphrtError(f"Its JSON has more than {MAX_CONTAINERS:,} objects and arrays, which is the limit.")
    try:
        document = json.loads(data)
    except ValueError as error:
        raise GraphrtError(f"Its JSON is damaged or cut short: {error}.") from error
    header = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise GraphrtError('It is JSON, but not a Paddle program, which has "base_code": {"magic": "pir"}.')
    if header["version"] > NEWEST_VERSION:
        raise GraphrtError(
            f"It has PIR version {header['version']}, and graphrt reads up to {NEWEST_VERSION}. "
            "Upgrade graphrt, or export the model with Paddle 3.3."
        )
    reader = _Reader()
    block = reader.block(document["program"]["regions"][0], 0)
    fetches = sorted((node for node in block.nodes if node.type == "fetch"), key=lambda node: node.attrs["col"])
    body = tuple(node for node in block.nodes if node.type != "fetch")
    main = Block(body, tuple(node.operands[0] for node in fetches), reader.inputs)
    return Graph("pir", main, tuple(str(node.attrs["name"]) for node in fetches), reader.weights)


def value_names(document: Any) -> dict[int, str]:
    """The name that `read_pir` gives each value of a program that it accepts, by the value's id."""
    reader = _Reader()
    reader.block(document["program"]["regions"][0], 0)
    return reader.names


class _Reader:
    """Gives values names: a parameter or an input has its own, and any other is called like `conv2d_236`."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {0: ""}
        self.taken: set[str] = set()
        self.inputs: dict[str, TensorType] = {}
        self.weights: dict[str, Weight] = {}
        self.count = 0

    def block(self, region: Any, depth: int) -> Block:
        if not region["blocks"]:
            return Block()
        (block,) = region["blocks"]
        self.count += len(block["ops"])
        check_size(self.count, depth)
        args = {self._define(arg["#"], "arg"): _type(arg["TT"]) for arg in block["args"]}
        nodes = [node for op in block["ops"] if (node := self._node(op, depth))]
        if nodes and nodes[-1].type == "yield":
            return Block(tuple(nodes[:-1]), tuple(nodes[-1].operands), args)
        return Block(tuple(nodes), (), args)

    def _node(self, op: Any, depth: int) -> Node | None:
        if op["#"] == "p":
            name = self._declare(op["O"]["%"], op["A"][3])
            if op["OA"][0] if "OA" in op else True:
                self.weights[name] = Weight(_type(op["O"]["TT"]), is_buffer=not op["A"][1])
            else:  # An RNN's dropout state, which is not saved and not read.
                self.names[op["O"]["%"]] = ""
            return None
        dialect, _, type_ = op["#"].partition(".")
        attrs = {attr["N"]: _value(attr["AT"]) for attr in op["A"]}
        if type_ in ("data", "feed"):
            (result,) = op["O"]
            self.inputs[self._declare(result["%"], attrs["name"])] = _type(result["TT"])
            return None
        if dialect == "0":
            type_ = f"builtin.{type_}"
        if type_ == "rms_norm" and "begin_norm_axis" in attrs:  # Paddle 3.3 gave this op's name to a simpler one.
            type_ = "fused_rms_norm_quant"
        operands = [self._lookup(operand["%"], type_) for operand in op["I"]]
        blocks = tuple(self.block(region, depth + 1) for region in op.get("regions", ()))
        results = [self._define(result["%"], type_.removeprefix("builtin.").rstrip("_")) for result in op["O"]]
        if (type_.endswith("_") or type_ == "array_pop") and (target := _OVERWRITTEN.get(type_, 0)) is not None:
            results[0] = self.names[op["O"][0]["%"]] = operands[target]
        types = {name: _type(result["TT"]) for name, result in zip(results, op["O"], strict=True)}
        counts = {str(i): len(out["TT"]["D"]) for i, out in enumerate(op["O"]) if out["TT"]["#"] == "0.t_vec"}
        inputs = {"0": tuple(operands)} if type_ == "builtin.combine" else positional(operands)
        return Node(type_.rstrip("_"), inputs, positional(results), attrs, types, blocks, counts)

    def _declare(self, id_: int, name: str) -> str:
        if not isinstance(name, str) or not name or (name in self.taken and name not in self.weights):
            raise GraphrtError(f"An input or parameter has the name {name!r}, which is empty or taken.")
        if id_ in self.names and id_ >= 0:
            raise GraphrtError(f"It defines the value {id_} twice.")
        self.names[id_] = name
        self.taken.add(name)
        return name

    def _define(self, id_: int, stem: str) -> str:
        if id_ == 0:
            return ""
        name = f"{stem}_{abs(id_):.0f}"
        while name in self.taken:
            name += f"_{len(self.names) + len(self.taken)}"
        return self._declare(id_, name)

    def _lookup(self, id_: int, type_: str) -> str:
        if id_ not in self.names:
            raise GraphrtError(f"A {type_} op reads the value {id_!r}, which no earlier op defines.")
        return self.names[id_]


def _type(type_: Any) -> TensorType:
    if type_["#"] not in ("0.t_dtensor", "1.t_dense_tensor_array"):
        return TensorType()
    dtype = _ELEMENTS.get(type_["D"][0]["#"].removeprefix("0.t_"))
    if type_["#"] != "0.t_dtensor":
        return TensorType(None, dtype, sequence=True)
    return TensorType(tuple(None if n < 0 else n for n in type_["D"][1]), dtype)


def _value(attr: Any) -> Any:
    if "VD" in attr:
        return float(attr["VD"])
    if attr["#"] == "0.a_array":
        return [_value(item) for item in attr["D"]]
    if attr["#"] in ("0.a_c64", "0.a_c128"):
        return complex(*attr["D"])
    if attr["#"] == "1.a_scalar":  # [dtype, value], or [dtype, real, imaginary]
        return attr["D"][1] if len(attr["D"]) == 2 else complex(*attr["D"][1:])
    return attr.get("D")
