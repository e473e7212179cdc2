"""ONNX files to a Program and its parameters, and weights back."""

from typing import Any

from graphrt.convert.onnx.importer import import_onnx
from graphrt.extras import require

__all__ = ["export_weights", "import_onnx"]


def __getattr__(name: str) -> Any:
    """Writing needs the `onnx` package, and reading does not."""
    if name != "export_weights":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("onnx", extra="convert")
    from graphrt.convert.onnx.export import export_weights

    return export_weights
