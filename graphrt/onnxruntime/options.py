"""The options of a session and of a run. Most only tune onnxruntime, and are kept so that they can be read back."""

import enum
from dataclasses import dataclass, field
from typing import Any, NoReturn

from graphrt.onnxruntime import exceptions
from graphrt.onnxruntime.exceptions import BadCall, BadValue


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


_HARMLESS_VALUES = {"session.load_model_format": ("", "ONNX"), "ep.context_enable": ("", "0")}
"""The entries that ask for other formats. Most others tune onnxruntime, or let it approximate."""


@dataclass(slots=True, eq=False)
class SessionOptions:
    """`intra_op_num_threads` limits the threads, and `optimized_model_filepath` gets the model as ONNX."""

    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _dims: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, repr=False)
    _external: dict[str, Any] = field(default_factory=dict, repr=False)
    _files: dict[str, memoryview] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if value not in _HARMLESS_VALUES.get(key, (value,)):
            _refuse(f"The session entry {key}={value!r}", "Leave it out, and give the path of an .onnx file.")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """A promise that lets onnxruntime optimise. The dim stays open here."""

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: list[str], values: list[Any]) -> None:
        if len(names) != len(values):
            raise BadValue(f"Got {len(names)} names and {len(values)} values. Give one value for each name.")
        self._external.update((name, value.numpy()) for name, value in zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: list[str], buffers: list[Any], lengths: list[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise BadValue("Give one buffer and one length for each file's name.")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str) -> None:
        _refuse(f"The library of custom ops {path}", "Define its ops in Python, with graphrt.lowering.")


@dataclass(slots=True, eq=False)
class RunOptions:
    """`terminate` stops a run from starting."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self, key)

    def add_active_adapter(self, adapter: Any) -> None:
        _refuse("A LoRA adapter", "Pass its tensors to `run` as inputs.")


def _entry(options: SessionOptions | RunOptions, key: str) -> str:
    if key not in options._entries:
        raise BadCall(f"{type(options).__name__} does not have configuration with key: {key}")
    return options._entries[key]


def _refuse(what: str, advice: str) -> NoReturn:
    raise exceptions.NotImplemented(f"{what} is not supported by graphrt. {advice}")
