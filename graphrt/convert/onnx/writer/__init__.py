"""Write any program, with its parameters, as an ONNX model."""

from graphrt.convert.onnx.writer.model import OnnxModel, to_onnx

__all__ = ["OnnxModel", "to_onnx"]
