"""One file per family of ONNX ops. Importing this package registers them."""

from graphrt.convert.onnx.lowerings import conv, norm, vision  # noqa: F401
