"""Where programs run, and whose kernels they get there."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import warnings
import weakref
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import is_jax, jax
from graphrt.forks import claim_jax
from graphrt.ir.strings import holds_text
from graphrt.kernels.table import ANY

if TYPE_CHECKING:
    from jax.sharding import Sharding

DeviceLike: TypeAlias = Any
"""None, "cpu", "gpu", "gpu:1", a registered name, a jax.Device, or a jax.sharding.Mesh."""


@dataclass(frozen=True)
class Device:
    name: str
    targets: tuple[str, ...]  # Whose kernels run here, in order of preference.
    place_of_copies: Sharding | None = None  # None is the first CPU, which JAX is asked for only when it is needed.
    batch_sharding: Sharding | None = None  # On a mesh, where inputs go.

    @functools.cached_property
    def sharding(self) -> Sharding:
        """Where a whole copy of a value goes."""
        claim_jax()
        return self.place_of_copies or jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])

    @property
    def key(self) -> str:
        return repr((self, self.place_of_copies and self.jax_devices))

    @property
    def is_host(self) -> bool:
        """Whether this is a plain CPU, where the direct executor can run."""
        return self.targets == ("cpu", ANY) and self.batch_sharding is None

    @functools.cached_property
    def jax_devices(self) -> list[Any]:
        if isinstance(self.sharding, jax.sharding.NamedSharding):
            return list(self.sharding.mesh.devices.flat)
        return list(self.sharding.device_set)

    @property
    def platform(self) -> str:
        return self.jax_devices[0].platform if self.place_of_copies else "cpu"

    def as_default(self) -> AbstractContextManager[Any]:
        """Within this, what JAX computes at once from NumPy arrays, as in folding, is computed here."""
        return jax.default_device(next(item for item in self.jax_devices if item.process_index == jax.process_index()))

    def place(self, value: Any) -> Any:
        """A whole copy of `value` here. An aligned NumPy array is shared with a CPU, not copied. Text stays put."""
        return jax.tree.map(lambda leaf: put(leaf, self.sharding), value, is_leaf=_is_zipped)

    def place_batch(self, array: Any) -> Any:
        """On a mesh, split the first dim over the devices if it divides. Results do not depend on that."""
        split = self.batch_sharding is not None and array.ndim and array.shape[0] % len(self.jax_devices) == 0
        return put(array, self.batch_sharding if split and self.batch_sharding else self.sharding)


_FIRST_CPU = Device("cpu", ("cpu", ANY))
REGISTERED: dict[str, Device] = {}
MAPPED: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
"""The JAX arrays that may be views of a file, and so can change after all, by id."""
_START_FAILURES: list[str] = []  # JAX reports one only once, and then goes on with the back ends that did start.
_NVIDIA_NODES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.


def register_device(name: str, device: Any, *, fallback: str | None = ANY) -> None:
    """Give a `jax.Device` a name, which is also a target for kernels.

    An op with no kernel for that target gets, by `fallback`: the "any" kernels; those of another target such as "cpu",
    then the "any" kernels; or, with None, an error.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name):
        raise GraphrtError(f"{name!r} cannot name a device. Start with a letter; then use letters, digits, _ . or -.")
    if name.lower() in ("cpu", "gpu", "cuda", ANY) or name in REGISTERED:
        raise GraphrtError(f"The device name {name!r} is taken. Choose another.")
    if not isinstance(device, jax.Device):
        raise GraphrtError(f"Device {name!r} needs a jax.Device, such as jax.devices()[0], but got {device!r}.")
    chains = {None: (), ANY: (ANY,), "cpu": ("cpu", ANY), "gpu": ("gpu", ANY)}
    chains |= {other: registered.targets for other, registered in REGISTERED.items()}
    if fallback not in chains:
        raise GraphrtError(f"{fallback!r} cannot be the fallback of {name!r}. Use one of {list(chains)}.")
    REGISTERED[name] = Device(name, (name, *chains[fallback]), jax.sharding.make_single_device_sharding(device))


def resolve(device: DeviceLike) -> Device:
    """The default is the first GPU if there is one, and else the CPU."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and device in REGISTERED:
        return REGISTERED[device]
    if not (
        isinstance(device, str | None)
        or (sys.modules.get("jax") and isinstance(device, jax.Device | jax.sharding.Mesh))
    ):
        raise GraphrtError(f"{device!r} is not a device. Use a name such as 'cpu', a jax.Device, or a Mesh.")
    return _built_in(device)


def available() -> list[Device]:
    """This process's devices, the default first, and then the registered ones."""
    resolve(None)  # Warns of a GPU that failed to start.
    return [resolve(device) for kind in ("gpu", "cpu") for device in _local(kind)] + list(REGISTERED.values())


@functools.lru_cache(64)
def _built_in(device: DeviceLike) -> Device:
    if device is None:
        return _built_in(_default())
    if isinstance(device, str) and device.lower() in ("cpu", "cpu:0"):
        return _FIRST_CPU
    if isinstance(device, jax.sharding.Mesh):
        mesh = jax.sharding.Mesh(device.devices, device.axis_names)  # With automatic axes: XLA works out the shardings.
        whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P(mesh.axis_names)))
        return Device(f"mesh of {mesh.size}", (mesh.devices.flat[0].platform, ANY), whole, split)
    if not isinstance(device, str):
        local = _local(device.platform)
        index = local.index(device) if device in local else device.id
        name = f"{device.platform}:{index}" if index else device.platform
        if name == "cpu":
            return _FIRST_CPU
        return Device(name, (device.platform, ANY), jax.sharding.make_single_device_sharding(device))
    match = re.fullmatch(r"(cpu|gpu)(?::(\d+))?", device.lower())
    if match and int(match[2] or 0) < len(_local(match[1])):
        return _built_in(_local(match[1])[int(match[2] or 0)])
    advice = "Add one with graphrt.register_device."
    if device.lower().startswith(("gpu", "cuda")):
        advice = "A GPU is named 'gpu' or 'gpu:1', and needs a driver and the 'cuda' extra."
        if not _local("gpu") and (failure := _gpu_failure()):
            raise GraphrtError(f"There is no device {device!r}. {failure} Mend that, or pass device='cpu'.")
    names = ", ".join(item.name for item in available())
    raise GraphrtError(f"There is no device {device!r}. Available: {names}. {advice}")


def _default() -> str:
    """Starting JAX takes time and threads, so it is asked for a GPU only if a plugin or the application names one."""
    platforms = _chosen_platforms()
    if not (platforms - {"cpu"} if platforms else importlib.util.find_spec("jax_plugins")):
        return "cpu"
    if _local("gpu"):
        return "gpu"
    if failure := _gpu_failure():
        warnings.warn(
            f"graphrt is running on the CPU. {failure} If the CPU is what you want, pass device='cpu'.",
            RuntimeWarning,
            stacklevel=2,
        )
    return "cpu"


def _chosen_platforms() -> set[str]:
    chosen = jax.config.jax_platforms if sys.modules.get("jax") else os.environ.get("JAX_PLATFORMS")  # type: ignore[attr-defined]
    return set(filter(None, (chosen or "").split(",")))


def _gpu_failure() -> str | None:
    """Why JAX has no GPU, if it should have one."""
    import pkgutil

    _local("cuda")  # A failure that JAX kept quiet about comes out only under this name.
    if _START_FAILURES:
        return f"JAX could not start a GPU: {_START_FAILURES[0].rstrip('.')}."
    platforms, plugins = _chosen_platforms(), importlib.util.find_spec("jax_plugins")
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (platforms and not platforms & {"cuda", "gpu"})
    if plugins and not hidden and any(map(os.path.exists, _NVIDIA_NODES)):
        for module in pkgutil.iter_modules(plugins.submodule_search_locations or []):
            if "cuda" in module.name:  # JAX only logs a plugin's error, and goes on as if it were not installed.
                return f"There is an NVIDIA driver, but JAX's plugin {module.name} did not start. JAX's log says why."
    return None


def _local(platform: str) -> list[Any]:
    claim_jax()
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError as error:
        if str(error).startswith("Unknown backend") or str(error) in _START_FAILURES:
            return []
        _START_FAILURES.append(str(error))
    with suppress(RuntimeError):  # The failure may have been another back end's.
        return jax.local_devices(backend=platform)
    return []


def _is_zipped(value: Any) -> bool:
    """Whether it is the list of dicts that `zip_map` gives."""
    return type(value) is list and bool(value) and all(type(item) is dict for item in value)


def _is_ready_on_one_cpu(array: Any) -> bool:
    return (
        hasattr(array, "is_ready") and array.is_ready() and [device.platform for device in array.devices()] == ["cpu"]
    )


def put(array: Any, sharding: Sharding) -> jax.Array:
    """`array` under `sharding`. Across processes, each passes the same host array and keeps only its own part."""
    if holds_text(array):
        return array
    claim_jax()
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def detached(values: dict[str, Any]) -> dict[str, Any]:
    """`values` with copies of its NumPy arrays, for a call that returns before the device is done.

    A GPU reads an array some time after it was handed over, and a CPU shares it, so the caller's may change first.
    """
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, values)


def to_host(array: Any) -> np.ndarray:
    """The whole of `array` in this process. If it is split over processes, all of them must call this."""
    if is_jax(array) and not _is_ready_on_one_cpu(array):
        claim_jax()
    if not (getattr(array, "is_fully_addressable", True) or array.is_fully_replicated):
        from jax.experimental.multihost_utils import process_allgather

        with jax.enable_x64(True):
            return np.asarray(process_allgather(array, tiled=True))
    return np.asarray(array)
