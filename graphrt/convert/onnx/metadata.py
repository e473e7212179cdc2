"""What an ONNX file says about itself, as a program's `metadata` and `about`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from graphrt.convert.onnx.types import dropped_dim_names
from graphrt.ir import Program

if TYPE_CHECKING:
    import onnx

_MODEL_FIELDS = {
    "producer_name": "producer_name",
    "producer_version": "producer_version",
    "domain": "domain",
    "description": "doc_string",
}
_GRAPH_FIELDS = {"graph_name": "name", "graph_description": "doc_string"}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


def strings_of(model: onnx.ModelProto) -> dict[str, tuple[tuple[str, str], ...]]:
    """The two fields, by name. What the file leaves empty is left out of `about`."""
    about = {key: _text(getattr(model, field)) for key, field in _MODEL_FIELDS.items()}
    about |= {key: _text(getattr(model.graph, field)) for key, field in _GRAPH_FIELDS.items()}
    about["version"] = str(model.model_version) if model.HasField("model_version") else ""
    about["onnx_opsets"] = " ".join(f"{_text(item.domain)}:{item.version}" for item in model.opset_import)
    values = (*model.graph.input, *model.graph.output)
    dims = {_text(value.name): names for value in values if (names := dropped_dim_names(value))}
    about["onnx_dims"], about["onnx_layers"] = _as_json(dims), _as_json(_layers_of(model.graph))
    metadata = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    return {"metadata": tuple(metadata.items()), "about": tuple(item for item in about.items() if item[1])}


def _layers_of(graph: onnx.GraphProto) -> dict[str, str]:
    """The layer of each product's weight. PyTorch's exporter notes the scopes around a node, and last the op's own."""
    layers: dict[str, str] = {}
    for node in graph.node:
        for entry in node.metadata_props if node.op_type in _PRODUCTS else ():
            scopes = re.findall("'([^']*)'", _text(entry.value)) if entry.key == "pkg.torch.onnx.name_scopes" else []
            layers |= {_text(name): scopes[-2] for name in node.input[1:2] if any(scopes[-2:-1])}
    weights = {_text(item.name) for item in graph.initializer} if layers else set()
    return {name: path for name, path in layers.items() if name in weights}


def _as_json(items: dict[str, Any]) -> str:
    """Most models have none of these, and then need not wait for the import."""
    if not items:
        return ""
    import json

    return json.dumps(items)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def describe(model: onnx.ModelProto, program: Program) -> None:
    """Put the program's strings into `model`. Its producer is graphrt."""
    about = dict(program.about) | {"producer_name": "graphrt", "producer_version": ""}
    for message, fields in ((model, _MODEL_FIELDS), (model.graph, _GRAPH_FIELDS)):
        for key in fields.keys() & about.keys():
            setattr(message, fields[key], about[key])
    if re.fullmatch(r"-?[0-9]{1,19}", version := about.get("version", "")) and abs(int(version)) < 2**63:
        model.model_version = int(version)
    for key, value in program.metadata:
        model.metadata_props.add(key=key, value=value)


def domains_of(program: Program) -> list[str]:
    """The domains that the program's source imported."""
    return [item.rpartition(":")[0] for item in dict(program.about).get("onnx_opsets", "").split()]
