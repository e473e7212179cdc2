"""What an ONNX file says about itself, as a program's `metadata` and `about`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

_MODEL_FIELDS = {
    "producer_name": "producer_name",
    "producer_version": "producer_version",
    "domain": "domain",
    "description": "doc_string",
}
_GRAPH_FIELDS = {"graph_name": "name", "graph_description": "doc_string"}


def strings_of(model: onnx.ModelProto) -> dict[str, tuple[tuple[str, str], ...]]:
    """The two fields, by name. What the file leaves empty is left out of `about`."""
    about = {key: _text(getattr(model, field)) for key, field in _MODEL_FIELDS.items()}
    about |= {key: _text(getattr(model.graph, field)) for key, field in _GRAPH_FIELDS.items()}
    about["version"] = str(model.model_version) if model.HasField("model_version") else ""
    about["onnx_opsets"] = " ".join(f"{_text(item.domain)}:{item.version}" for item in model.opset_import)
    metadata = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    return {"metadata": tuple(metadata.items()), "about": tuple(item for item in about.items() if item[1])}


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
