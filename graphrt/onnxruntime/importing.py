"""Make `import onnxruntime` give this package."""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from graphrt.onnxruntime import real

VERSION = "1.32.0"
"""The release of onnxruntime whose interface this follows. Libraries compare it with the oldest that they support."""

_METADATA = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {VERSION}\n"
_BINDINGS = (real.NATIVE, "_pybind_state", "onnxruntime_inference_collection")


def install() -> None:
    """From here on, `import onnxruntime` gives `graphrt.onnxruntime`, here and in the workers of `multiprocessing`."""
    package = sys.modules["graphrt.onnxruntime"]
    if (earlier := sys.modules.get("onnxruntime")) is package:
        return
    if hasattr(earlier, "InferenceSession"):
        message = "onnxruntime is already imported, and the modules that imported it keep it. Call install() earlier."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        real.native()  # A process can load it only once, so it is taken while it still has its name.
    for name in [name for name in sys.modules if name.startswith("onnxruntime.")]:
        del sys.modules[name]
    public = {name: value for name, value in vars(package).items() if not name.startswith("_")}
    bindings = {name: _module(f"capi.{name}", **public, __getattr__=real.function) for name in _BINDINGS}
    capi = vars(package)["capi"] = _module("capi", **bindings, __path__=real.folders("capi"))
    sys.modules.update({"onnxruntime": package} | {module.__name__: module for module in (capi, *bindings.values())})
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if real.STAND_IN not in sys.path:
        sys.path.insert(0, real.STAND_IN)  # A spawned worker gets this path, and no module.


def tool(name: str) -> ModuleType:
    """The package's `__getattr__`. `from onnxruntime import tools` would else look for `graphrt.onnxruntime.tools`."""
    if name in real.TOOLS and _Finder in sys.meta_path and real.folders():
        return importlib.import_module(f"onnxruntime.{name}")
    raise AttributeError(f"graphrt.onnxruntime has no {name!r}.")


def _module(name: str, /, **members: Any) -> ModuleType:
    module = ModuleType(f"onnxruntime.{name}")
    vars(module).update(members, __spec__=ModuleSpec(module.__name__, None))
    return module


def _distribution() -> Any:
    from importlib.metadata import Distribution

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            return _METADATA if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return Path(real.STAND_IN, path)

    return StandIn()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return PathFinder.find_spec(name, real.folders()) if package == "onnxruntime" and rest in real.TOOLS else None

    @staticmethod
    def find_distributions(context: Any = None) -> list[Any]:
        """Some libraries ask `importlib.metadata` whether onnxruntime is installed, and else run pip."""
        return [_distribution()] if getattr(context, "name", None) == "onnxruntime" else []
