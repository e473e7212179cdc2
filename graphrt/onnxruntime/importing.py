"""Make `import onnxruntime` give this package."""

import importlib.metadata
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

VERSION = "1.32.0"
"""The release of onnxruntime whose interface this follows. Libraries compare it with the oldest that they support."""

_STAND_IN = str(Path(__file__).with_name("stand_in"))
_BINDINGS = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
_TOOLS = ("datasets", "quantization", "tools", "transformers")


def install() -> None:
    """From here on, `import onnxruntime` gives `graphrt.onnxruntime`, here and in the workers of `multiprocessing`."""
    package = sys.modules["graphrt.onnxruntime"]
    if (earlier := sys.modules.get("onnxruntime")) is package:
        return
    if hasattr(earlier, "InferenceSession"):
        message = "onnxruntime is already imported, and the modules that imported it keep it. Call install() earlier."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    for name in [name for name in sys.modules if name.startswith("onnxruntime.")]:
        del sys.modules[name]
    capi = ModuleType("onnxruntime.capi")
    vars(capi).update(dict.fromkeys(_BINDINGS, package), __path__=[], __spec__=ModuleSpec(capi.__name__, None))
    vars(package)["capi"] = capi
    sys.modules.update({"onnxruntime": package, capi.__name__: capi})
    sys.modules.update((f"{capi.__name__}.{name}", package) for name in _BINDINGS)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if _STAND_IN not in sys.path:
        sys.path.insert(0, _STAND_IN)  # A spawned worker gets this path, and no module.


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(_STAND_IN, path)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """onnxruntime's tools are plain Python, which libraries import. They come from its package, if it is there."""
        package, _, tool = name.partition(".")
        if package != "onnxruntime" or tool not in _TOOLS:
            return None
        real = PathFinder.find_spec(package, [entry for entry in sys.path if entry != _STAND_IN])
        return real and PathFinder.find_spec(name, real.submodule_search_locations or [])

    @staticmethod
    def find_distributions(context: Any = None) -> list[_Distribution]:
        """Some libraries ask `importlib.metadata` whether onnxruntime is installed, and else run pip."""
        return [_Distribution()] if getattr(context, "name", None) == "onnxruntime" else []
