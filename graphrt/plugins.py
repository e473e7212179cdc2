"""Installed packages that add ops, kernels, devices and lowerings through the `graphrt.plugins` entry point.

Plugins are found through package metadata alone, once, when the API is first used. No model file names one.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from graphrt.forks import Lock

GROUP = "graphrt.plugins"
STATUS: dict[str, str | None] = {}
"""Each plugin's name, with None if it loaded, or else what went wrong."""

_loading = Lock()
_begun = _done = False


class PluginWarning(UserWarning):
    """A plugin could not be loaded."""


def load_plugins_once() -> bool:
    """Other threads wait here for the plugins. False says that the caller is a plugin, which need not."""
    global _begun, _done
    with _loading():
        if not _begun:
            _begun = True
            try:
                if _may_be_installed():
                    load_plugins()
            finally:
                _done = True
        return _done


def _may_be_installed() -> bool:
    """A quick look into the folders on the path. Importing `importlib.metadata` takes as long as loading a model."""
    finders = (finder.__module__ for finder in sys.meta_path if hasattr(finder, "find_distributions"))
    if any(not name.startswith(("_frozen_importlib", "graphrt.")) for name in finders):
        return True
    for folder in sys.path:
        if os.path.isfile(folder):  # An archive.
            return True
        with suppress(OSError):
            if any(_names_group(folder, name) for name in os.listdir(folder or ".") if name.lower().endswith("-info")):
                return True
    return False


def _names_group(folder: str, metadata: str) -> bool:
    try:
        with open(os.path.join(folder, metadata, "entry_points.txt"), "rb", buffering=0) as file:
            return GROUP.encode() in file.read()
    except OSError:
        return False


def load_plugins() -> None:
    """Load each plugin wholly or not at all. Its entry point is a function to call, or a module to import."""
    from importlib.metadata import entry_points

    from graphrt.convert.custom import USER_FORMS, USER_LOWERINGS
    from graphrt.kernels.table import transaction
    from graphrt.runtime.devices import REGISTERED

    for point in sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value)):
        try:
            with transaction(), _restoring(REGISTERED), _restoring(USER_LOWERINGS), _restoring(USER_FORMS):
                if callable(register := point.load()):
                    register()
            STATUS[point.name] = None
        except (Exception, SystemExit) as error:
            STATUS[point.name] = f"{type(error).__name__}: {error}"
            warnings.warn(
                f"The graphrt plugin {point.name!r} ({point.value}) failed, and nothing of it was registered. "
                f"Repair or uninstall it. {STATUS[point.name]}",
                PluginWarning,
                stacklevel=1,
            )


@contextmanager
def _restoring(registry: dict[Any, Any]) -> Iterator[None]:
    before = set(registry)
    try:
        yield
    except BaseException:
        for key in registry.keys() - before:
            del registry[key]
        raise
