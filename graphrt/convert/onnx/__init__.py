"""ONNX files to a Program and its parameters, and weights back."""
