"""Dependencies that may be missing, and JAX, which is imported only by what needs it."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from graphrt.errors import GraphrtError


def require(module: str, *, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GraphrtError(
            f"This needs the {module!r} package, which cannot be imported ({error}). "
            f'Install the {extra!r} extra: pip install "graphrt[{extra}]", or pip install ".[{extra}]" in a checkout.'
        ) from error


def import_jax() -> ModuleType:
    try:
        return importlib.import_module("jax")
    except ImportError as error:
        raise GraphrtError(
            f"This needs JAX, which cannot be imported ({error}). Only direct runs on a CPU work without it. "
            "Install it: pip install jax"
        ) from error


class _Jax:
    """Stands for the module, and imports it at its first use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that look a module over ask for these.
            raise AttributeError(name)
        setattr(self, name, value := getattr(import_jax(), name))
        return value


if TYPE_CHECKING:
    import jax as jax
else:
    jax = _Jax()


def is_jax(value: Any) -> bool:
    """Whether `value` is a `jax.Array`, which a tracer is too. It imports nothing."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_tracer(value: Any) -> bool:
    return is_jax(value) and isinstance(value, jax.core.Tracer)
