"""Valid files for each parser to start from: the tests', and those in $GRAPHRT_CORPUS and from `make paddle-check`."""

import json
import os
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx.backend.test.loader import load_model_tests

from graphrt.convert.paddle import proto
from graphrt.convert.paddle.weights import index_records
from graphrt.ir import TensorType

FOLDERS = ["programs", "tests/data", "build/paddle-check", *filter(None, [os.environ.get("GRAPHRT_CORPUS")])]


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
        case "paddle-legacy":
            yield from map(_without_call_stacks, [*_files("*.pdmodel"), *_files("__model__")])
        case "paddle-pir":
            yield from _files("model.json")
        case "paddle-parameters":
            yield from _pairs_of_tensors(Path("tests/data/paddle/all_dtypes_pir"))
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


def _without_call_stacks(data: bytes) -> bytes:
    program = proto.parse("Program", data)
    for op in (op for block in program.blocks for op in block.ops):
        for attr in [attr for attr in op.attrs if attr.name.startswith("op_")]:
            op.attrs.remove(attr)
    return program.SerializeToString()


def _pairs_of_tensors(case: Path) -> Iterator[bytes]:
    names, file = json.loads((case / "order.json").read_text()), case / "all.pdiparams"
    ends = [0, *(record.offset + record.size for record in index_records(file, dict.fromkeys(names, TensorType())))]
    return (file.read_bytes()[start:end] for start, end in zip(ends, ends[2:], strict=False))
