"""onnxruntime's Python interface, over `Model`. After `install()`, `import onnxruntime` gives this module."""

from typing import Any

from graphrt import Model as _Model
from graphrt.onnxruntime.binding import IOBinding, OrtValue
from graphrt.onnxruntime.description import ModelMetadata, NodeArg
from graphrt.onnxruntime.exceptions import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from graphrt.onnxruntime.importing import VERSION, install
from graphrt.onnxruntime.importing import tool as __getattr__
from graphrt.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from graphrt.onnxruntime.providers import OrtDevice, get_all_providers, get_available_providers, get_device
from graphrt.onnxruntime.session import InferenceSession, set_seed

__version__ = VERSION
__all__ = [  # Without the exceptions, as in onnxruntime: one of them would hide the built-in NotImplemented.
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_version_string() -> str:
    return VERSION


def _without_effect(*args: Any, **kwargs: Any) -> None:
    """graphrt has no telemetry and no log, and JAX loads CUDA's libraries itself."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
set_default_logger_severity = set_default_logger_verbosity = _without_effect
