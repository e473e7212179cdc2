"""onnxruntime's execution providers as devices: CUDA's is the GPU, and the CPU's is always there."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from graphrt.onnxruntime.exceptions import BadValue
from graphrt.runtime.devices import resolve

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers = dict[str, dict[str, str]]
"""Each provider in use with its options, the preferred one first."""


_DEVICE_TYPES = {"cpu": (0, 0), "cuda": (1, 0x10DE), "gpu": (1, 0)}  # The code of the type, and that of the vendor.


class OrtDevice:
    """Names a device. It has the methods of both of onnxruntime's classes of this name."""

    def __init__(self, device_type: int, mem_type: int, *vendor_and_id: int) -> None:
        self._type, self._memory = device_type, mem_type
        self._vendor, self._id = (0, *vendor_and_id)[-2:]

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        if ort_device_name not in _DEVICE_TYPES:
            raise BadValue(f"Unsupported device type: {ort_device_name}. Use one of {list(_DEVICE_TYPES)}.")
        code, usual = _DEVICE_TYPES[ort_device_name]
        return OrtDevice(code, 0, usual if vendor_id < 0 else int(vendor_id), device_id)

    @staticmethod
    def cpu() -> int:
        return 0

    @staticmethod
    def cuda() -> int:
        return 1

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def vendor_id(self) -> int:
        return self._vendor

    def mem_type(self) -> int:
        return self._memory

    def _get_c_device(self) -> "OrtDevice":
        return self

    gpu, default_memory, device_vendor_id, device_mem_type = cuda, cpu, vendor_id, mem_type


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
