"""onnxruntime's execution providers as devices: CUDA's is the GPU, and the CPU's is always there."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from graphrt.runtime.devices import resolve

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers = dict[str, dict[str, str]]
"""Each provider in use with its options, the preferred one first."""


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if get_device() == "GPU" else [CPU]


def get_device() -> str:
    return resolve(None).platform.upper()


def chosen(providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None) -> Providers:
    """What is available of `providers`, and then the CPU. As in onnxruntime, a wrong one gives only a warning."""
    wanted = [providers] if isinstance(providers, str) else list(providers or ())
    if wanted and options is not None:
        wanted = list(itertools.zip_longest(wanted, options, fillvalue={}))
    found: Providers = {}
    for item in wanted:
        name, settings = item if isinstance(item, tuple | list) and len(item) == 2 else (item, {})
        if name == CPU:
            found.setdefault(CPU, {})
        elif name in (available := get_available_providers()) and isinstance(settings, Mapping):
            found.setdefault(name, {"device_id": "0"} | {str(key): str(value) for key, value in settings.items()})
        else:
            message = f"Specified provider {name!r} is not in available provider names. graphrt has: {available}."
            warnings.warn(message, stacklevel=3)
    return found | {CPU: {}}


def device_for(providers: Providers) -> str:
    return "cpu" if next(iter(providers)) == CPU else f"gpu:{providers[CUDA]['device_id']}"
