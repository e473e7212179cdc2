"""Replaces itself in `sys.modules`, and the import gives what it finds there."""

from graphrt.onnxruntime import install

install()
