"""Write a program as ONNX, check it, and run it in onnxruntime."""

import onnx

from graphrt.convert.load import as_onnx
from tools.check.writer.cases import session_of


def written(program, params=None, opset=None, any_runtime=False):
    proto = as_onnx(program, params or {}, opset, any_runtime).proto()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def run(proto, inputs):
    return session_of(proto.SerializeToString()).run(None, inputs)


def op_types(proto):
    return [node.op_type for node in proto.graph.node]
