"""Optional dependencies."""

import importlib
from types import ModuleType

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
