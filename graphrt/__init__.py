"""Run, differentiate and fine-tune saved ONNX and Paddle models on JAX.

The names in `__all__` are the whole public API. They load on first use, with the installed plugins, so that
`graphrt --help` need not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from graphrt.errors import GraphrtError
from graphrt.forks import Lock

if TYPE_CHECKING:
    from graphrt.api import *  # noqa: F403

__version__ = "0.2.0"
__all__ = [  # noqa: F405
    "Builder",
    "GraphrtError",
    "Host",
    "Model",
    "Program",
    "RecompileWarning",
    "Static",
    "edit",
    "export_weights",
    "kernel",
    "load",
    "load_combine",
    "load_program",
    "lowering",
    "op",
    "register_device",
    "run_program",
    "run_program_grad",
    "save_combine",
    "save_program",
    "train",
]

_loading = Lock()  # Other threads wait for the plugins; the plugins themselves get the names at once.
_plugins_started = False


def __getattr__(name: str) -> Any:
    global _plugins_started
    if name not in __all__:
        raise AttributeError(f"module 'graphrt' has no attribute {name!r}")
    api = importlib.import_module("graphrt.api")
    with _loading():
        if not _plugins_started:
            _plugins_started = True
            importlib.import_module("graphrt.plugins").load_plugins()
            globals().update((public, getattr(api, public)) for public in __all__ if hasattr(api, public))
    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
