"""Valid files for each parser to start from: the tests', and those in $GRAPHRT_CORPUS."""

import json
import os
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
from onnx.backend.test.loader import load_model_tests

from graphrt.convert.paddle import proto
from graphrt.convert.paddle.weights import index_records
from graphrt.ir import TensorType
from tests.convert.onnx import test_classical_ops as ml

FOLDERS = ["programs", "tests/data", *filter(None, [os.environ.get("GRAPHRT_CORPUS")])]


def seeds(parser: str) -> Iterator[bytes]:
    match parser:
        case "program":
            yield from _files("*.grt")
        case "checkpoint":
            yield from _files("*.safetensors")
            yield safetensors.numpy.save({"a": np.arange(3), "b": np.zeros((2, 0), "float16")}, {"format": "np"})
        case "onnx":
            yield from _files("*.onnx")
            yield from _onnx_cases()
            yield from _classical_cases()
        case "paddle-legacy":
            programs = list(map(_without_call_stacks, [*_files("*.pdmodel"), *_files("__model__")]))
            yield from (*programs, *dict(pair for data in programs for pair in _legacy_ops(data)).values())
        case "paddle-pir":
            programs = list(_files("model.json"))
            yield from (*programs, *dict(pair for data in programs for pair in _pir_ops(data)).values())
        case "paddle-parameters":
            yield from _pairs_of_tensors(Path("tests/data/paddle/all_dtypes_pir"))
        case "recipe":
            yield from (path.read_bytes() for path in sorted(Path("tests/data/recipes").glob("*.json")))
        case "state-dict":
            yield from _files("*.pdparams")
            pieces = {"w": {"OriginShape": (2, 2), "slices": ["w@@.0", "w@@.1"]}}
            state = {"w@@.0": np.ones(2), "w@@.1": np.ones(2), "UnpackBigParamInfor@@": pieces, "n": np.int8(1)}
            yield from (pickle.dumps(state, protocol) for protocol in (2, 3, 4))


def _files(pattern: str) -> Iterator[bytes]:
    return (path.read_bytes() for folder in FOLDERS for path in sorted(Path(folder).rglob(pattern)))


def _onnx_cases() -> Iterator[bytes]:
    """ONNX's own test of each op. Operands after the first are stored, as in a real model, so that they are read."""
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        cases = [case for case in load_model_tests(kind="node") if "_expanded" not in case.name]
    for case in cases:
        graph = case.model.graph
        for info, value in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(value, np.ndarray) and value.size <= 64:
                graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
                graph.input.remove(info)
        yield case.model.SerializeToString()


def _classical_cases() -> Iterator[bytes]:
    """ONNX's own tests leave out most of ai.onnx.ml."""
    for cases in (ml.encoders, ml.linear_models, ml.support_vectors, ml.trees, ml.strings):
        for op_type, inputs, options in (case.values for case in cases()):
            yield ml.one_node(op_type, inputs, **options)[0].SerializeToString()


def _without_call_stacks(data: bytes) -> bytes:
    program = proto.parse("Program", data)
    for op in (op for block in program.blocks for op in block.ops):
        for attr in [attr for attr in op.attrs if attr.name.startswith("op_")]:
            op.attrs.remove(attr)
    return program.SerializeToString()


def _legacy_ops(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Each op's type, with a program of that op alone. Small files are what makes fuzzing fast."""
    whole = proto.parse("Program", data).blocks[0]
    variables, by_type = {var.name: var for var in whole.vars}, {op.type: op for op in whole.ops}
    for op in by_type.values():
        reads, writes = ([name for slot in slots for name in slot.variables] for slots in (op.inputs, op.outputs))
        program = proto.parse("Program", b"")
        block = program.blocks.add(
            vars=[variables[name] for name in dict.fromkeys(reads + writes) if name in variables]
        )
        for column, name in enumerate(dict.fromkeys(reads)):
            if name in variables and not variables[name].persistable:
                slot = {"name": "Out", "variables": [name]}
                block.ops.add(type="feed", outputs=[slot], attrs=[{"name": "col", "i": column}])
        block.ops.append(op)
        main = next((slot.variables for slot in op.outputs if slot.name in ("Out", "Y", "Output")), writes)
        block.ops.add(type="fetch", inputs=[{"name": "X", "variables": main[:1]}], attrs=[{"name": "col"}])
        yield op.type, program.SerializeToString()


def _pir_ops(data: bytes) -> Iterator[tuple[str, bytes]]:
    """The same, with the constants and lists that the op reads. Its other operands become inputs."""
    document = json.loads(data)
    block = document["program"]["regions"][0]["blocks"][0]
    ops = [op for op in block["ops"] if op["#"] != "p"]
    makers = {result["%"]: (op, result) for op in ops for result in op["O"]}
    makers |= {op["O"]["%"]: (op, op["O"]) for op in block["ops"] if op["#"] == "p"}

    def edge(kind: str, inputs: list[int], result: Any, **attrs: Any) -> Any:
        listed = [{"N": name, "AT": {"#": "0.a_any", "D": value}} for name, value in attrs.items()]
        return {"#": kind, "A": listed, "I": [{"%": id_} for id_ in inputs], "O": [result]}

    def with_operands(op: Any) -> Iterator[Any]:
        for maker, result in (makers[id_] for id_ in {item["%"] for item in op.get("I", ())} if id_ in makers):
            if maker["#"] in ("p", "1.full", "1.full_int_array", "0.combine"):
                yield from with_operands(maker)
            else:
                yield edge("1.data", [], result, name=f"x{result['%']}")
        yield {key: value for key, value in op.items() if key != "OA" or op["#"] == "p"}

    for op in {op["#"]: op for op in ops if op["O"]}.values():
        block["ops"] = [
            *with_operands(op),
            edge("1.fetch", [op["O"][0]["%"]], op["O"][0] | {"%": 10**6}, name="y", col=0),
        ]
        yield op["#"], json.dumps(document, separators=(",", ":")).encode()


def _pairs_of_tensors(case: Path) -> Iterator[bytes]:
    names, file = json.loads((case / "order.json").read_text()), case / "all.pdiparams"
    ends = [0, *(record.offset + record.size for record in index_records(file, dict.fromkeys(names, TensorType())))]
    return (file.read_bytes()[start:end] for start, end in zip(ends, ends[2:], strict=False))
