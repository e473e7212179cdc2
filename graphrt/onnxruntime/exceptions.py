"""onnxruntime's exception classes, which programs catch by name. Each is a GraphrtError too."""

import os

from graphrt.convert.sniff import find_model
from graphrt.errors import GraphrtError


class _Status(GraphrtError):
    """Its text starts as onnxruntime's does, since programs also look for the code in it."""

    status = "1 : FAIL"

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.status} : {super().__str__()}"


class Fail(_Status):
    pass


class InvalidArgument(_Status):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(_Status):
    status = "3 : NO_SUCHFILE"


class NoModel(_Status):
    status = "4 : NO_MODEL"


class EngineError(_Status):
    status = "5 : ENGINE_ERROR"


class RuntimeException(_Status):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(_Status):
    status = "7 : INVALID_PROTOBUF"


class ModelLoaded(_Status):
    status = "8 : MODEL_LOADED"


class NotImplemented(_Status):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(_Status):
    status = "10 : INVALID_GRAPH"


class EPFail(_Status):
    status = "11 : EP_FAIL"


class NotFound(_Status):
    status = "14 : NOT_FOUND"


class OpFailed(Fail, InvalidArgument, RuntimeException):
    """Which of these onnxruntime raises depends on the kernel, so a handler for any of them catches this."""

    status = Fail.status


class ModelRefused(InvalidGraph, NotImplemented, Fail):
    """The same, for a model that can be read but not run."""


class BadValue(GraphrtError, ValueError):
    pass


class BadType(GraphrtError, TypeError):
    pass


class BadCall(GraphrtError, RuntimeError):
    pass


def load_failure(source: str | bytes, error: GraphrtError) -> GraphrtError:
    """`error` as the class that onnxruntime would raise. Programs download a missing or damaged file again."""
    if isinstance(source, str):
        try:
            find_model(source)
        except GraphrtError:
            return (InvalidProtobuf if os.path.isfile(source) else NoSuchFile)(str(error))
    from graphrt.convert.onnx.wire import Malformed

    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, Malformed):
        cause = cause.__cause__
    return (InvalidProtobuf if cause else ModelRefused)(str(error))
