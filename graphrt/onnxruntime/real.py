"""What onnxruntime's tools need of their own package, where that is installed. No model is run by it.

The tools are Python, but their rounding of weights and their graph optimiser are in onnxruntime's native module.
"""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from graphrt.onnxruntime.options import SessionOptions

STAND_IN = str(Path(__file__).with_name("stand_in"))
TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")
NATIVE = "onnxruntime_pybind11_state"


def folders(*inner: str) -> list[str]:
    """The real package's folder, or one inside it. The list is empty if it is not installed."""
    spec = PathFinder.find_spec("onnxruntime", [entry for entry in sys.path if entry != STAND_IN])
    return [str(Path(folder, *inner)) for folder in (spec and spec.submodule_search_locations) or ()]


@functools.cache
def native() -> Any:
    loaded = sys.modules.get(f"onnxruntime.capi.{NATIVE}")
    if hasattr(loaded, "__file__"):
        return loaded
    if not (spec := PathFinder.find_spec(f"real_onnxruntime.{NATIVE}", folders("capi"))) or not spec.loader:
        return None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def function(name: str) -> Any:
    """One of the functions with which the quantisers round arrays."""
    if name.startswith("quantize_") and native():
        return getattr(native(), name)
    raise AttributeError(f"graphrt.onnxruntime has no {name!r}.")


def serves_a_tool() -> bool:
    """Whether this package stands in for onnxruntime, and the program has imported one of the tools."""
    is_installed = sys.modules.get("onnxruntime") is sys.modules[__package__]
    return is_installed and any(f"onnxruntime.{name}" in sys.modules for name in TOOLS) and native() is not None


def write_optimized(source: str | bytes, options: SessionOptions, disabled: Iterable[str]) -> None:
    """Have onnxruntime write `optimized_model_filepath`. Its tools look for the nodes that its optimiser leaves."""
    module = native()
    theirs = module.SessionOptions()
    for field in dataclasses.fields(options):
        if hasattr(theirs, field.name):
            setattr(theirs, field.name, type(getattr(theirs, field.name))(getattr(options, field.name)))
    for entry in options._entries.items():
        theirs.add_session_config_entry(*entry)
    for dim in options._dims.items():
        theirs.add_free_dimension_override_by_name(*dim)
    cpu = module.OrtDevice(module.OrtDevice.cpu(), module.OrtDevice.default_memory(), 0)
    shared, external = (
        {name: module.OrtValue.ortvalue_from_numpy(array, cpu) for name, array in arrays.items()}
        for arrays in (options._initializers, options._external)
    )
    for item in shared.items():
        theirs.add_initializer(*item)
    if external:
        theirs.add_external_initializers(list(external), list(external.values()))
    if files := options._files:
        theirs.add_external_initializers_from_files_in_memory([*files], [*files.values()], [*map(len, files.values())])
    session = module.InferenceSession(theirs, source, isinstance(source, str), False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set(disabled))
