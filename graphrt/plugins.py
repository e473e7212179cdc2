"""Installed packages that add ops, kernels, devices and lowerings through the `graphrt.plugins` entry point.

Plugins are found through package metadata alone, once, when the API is first used. No model file names one.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

from graphrt.convert.custom import USER_LOWERINGS
from graphrt.kernels.table import transaction
from graphrt.runtime.devices import REGISTERED

STATUS: dict[str, str | None] = {}
"""Each plugin's name, with None if it loaded, or else what went wrong."""


class PluginWarning(UserWarning):
    """A plugin could not be loaded."""


def load_plugins() -> None:
    """Load each plugin wholly or not at all. Its entry point is a function to call, or a module to import."""
    for point in sorted(entry_points(group="graphrt.plugins"), key=lambda point: (point.name, point.value)):
        try:
            with transaction(), _restoring(REGISTERED), _restoring(USER_LOWERINGS):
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
