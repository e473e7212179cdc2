"""Run a foreign model in the runtime that it was made for. Only `graphrt convert --verify` does."""

import importlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError

Values = dict[str, Any]


class OnnxRuntime:
    name = "onnxruntime"

    def __init__(self, path: Path) -> None:
        self.path, self.runtime = path, _installed("onnxruntime", "onnxruntime")

    def outputs(self, inputs: Values) -> list[Any]:
        return self._run(str(self.path), inputs, None)

    def values(self, inputs: Values, names: Sequence[str]) -> Values:
        """Those of `names` that a node of the main graph computes."""
        import onnx

        model = onnx.ModelProto.FromString(self.path.read_bytes())
        computed = {name for node in model.graph.node for name in node.output}
        computed -= {info.name for info in model.graph.output}
        known = [name for name in names if name in computed]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in known)
        return dict(zip(known, self._run(model.SerializeToString(), inputs, known), strict=False))

    def _run(self, model: str | bytes, inputs: Values, names: list[str] | None) -> list[Any]:
        options = self.runtime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = self.runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        folder = str(self.path.parent.absolute())
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        with _blaming(self.name):
            session = self.runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            return session.run(names, inputs)


class Paddle:
    name = "Paddle Inference"

    def __init__(self, path: Path) -> None:
        from graphrt.convert.paddle.importer import open_source

        self.runtime, self.source = _installed("paddle.inference", "paddlepaddle"), open_source(path)

    def outputs(self, inputs: Values) -> list[Any]:
        predictor = self._run(self.source.path.read_bytes(), inputs)
        with _blaming(self.name):
            return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    def values(self, inputs: Values, names: Sequence[str]) -> Values:
        """Those of `names` that an op of the main block computes."""
        graph = self.source.graph
        dense = {
            name
            for node in graph.block.nodes
            for name in node.results
            if name in node.types and node.types[name].shape is not None and name not in graph.block.results
        }
        fetching = _pir_fetching if graph.format == "pir" else _legacy_fetching
        program, known = fetching(self.source.path.read_bytes(), [name for name in names if name in dense])
        predictor, values = self._run(program, inputs), {}
        for name in known:
            with suppress(RuntimeError, ValueError):  # Paddle merges equal values, and cannot return every dtype.
                values[name] = predictor.get_output_handle(name).copy_to_cpu()
        return values

    def _run(self, program: bytes, inputs: Values) -> Any:
        """The predictor, after its run. Paddle goes by its files' names, so it gets a folder with the usual ones."""
        with tempfile.TemporaryDirectory() as name, _blaming(self.name):
            folder, weights = Path(name), list(self.source.records)
            if [file.name for file in weights] == sorted(self.source.graph.weights) and weights:  # A file for each.
                files = {folder / file.name: file for file in weights}
                (folder / "__model__").write_bytes(program)
                config = self.runtime.Config(name)
            else:
                files = {folder / "model.pdiparams": weights[0]} if weights else {}
                model = folder / ("model.json" if self.source.graph.format == "pir" else "model.pdmodel")
                model.write_bytes(program)
                config = self.runtime.Config(str(model), str(next(iter(files), "")))
            for link, file in files.items():
                link.symlink_to(file.absolute())
            config.disable_glog_info()
            config.disable_mkldnn()
            config.switch_ir_optim(False)
            predictor = self.runtime.create_predictor(config)
            for input_name in predictor.get_input_names():
                predictor.get_input_handle(input_name).copy_from_cpu(np.asarray(inputs[input_name], order="C"))
            predictor.run()
            return predictor


Reference = OnnxRuntime | Paddle
REFERENCES: Mapping[str, type[Reference]] = {"onnx": OnnxRuntime, "paddle": Paddle}


def _legacy_fetching(data: bytes, names: list[str]) -> tuple[bytes, list[str]]:
    """The program with a fetch op for each of `names`, and the names that got one."""
    from graphrt.convert.paddle import proto

    program = proto.parse("Program", data)
    ops = program.blocks[0].ops
    fetches = [op for op in ops if op.type == "fetch"]
    for column, name in enumerate(names, len(fetches)):
        fetch = ops.add()
        fetch.CopyFrom(fetches[0])
        fetch.inputs[0].variables[0] = name
        next(attr for attr in fetch.attrs if attr.name == "col").i = column
    return program.SerializeToString(), names


def _pir_fetching(data: bytes, names: list[str]) -> tuple[bytes, list[str]]:
    """A PIR value has only a number, with which the importer ends its name."""
    document = json.loads(data)
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    results = {str(result["%"]): result for op in ops if op["#"] != "p" for result in op["O"]}
    fetches = [op for op in ops if op["#"] == "1.fetch"]
    known: list[str] = []
    for name in names:
        if result := results.get(name.rstrip("_").rpartition("_")[2]):
            attrs = [
                {"N": "name", "AT": {"#": "0.a_str", "D": name}},
                {"N": "col", "AT": {"#": "0.a_i32", "D": len(fetches) + len(known)}},
            ]
            unused = 2**30 + len(known)
            ops.append(fetches[0] | {"A": attrs, "I": [{"%": result["%"]}], "O": [result | {"%": unused}]})
            known.append(name)
    return json.dumps(document).encode(), known


def _installed(module: str, package: str) -> Any:
    level = logging.root.level
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(module)
    except ImportError as error:
        raise GraphrtError(
            f"--verify compares with {package}, which cannot be imported ({error}). Install it: pip install {package}."
        ) from error
    finally:
        logging.root.setLevel(level)  # Importing Paddle turns on every library's log.


@contextmanager
def _blaming(runtime: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Neither runtime has a base class for its errors.
        raise GraphrtError(
            f"There is nothing to compare with, because {runtime} fails on this model and these inputs. "
            f"Give other inputs, or leave out --verify. It says: {str(error).strip()[-1000:]}"
        ) from error
