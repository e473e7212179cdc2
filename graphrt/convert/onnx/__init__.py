"""ONNX files to a Program and its parameters, and weights back."""

from graphrt.extras import require

require("onnx", extra="convert")

import graphrt.kernels  # noqa: E402, F401  Defines the ops that lowerings emit.
from graphrt.convert.onnx.export import export_weights  # noqa: E402
from graphrt.convert.onnx.importer import import_onnx  # noqa: E402

__all__ = ["export_weights", "import_onnx"]
