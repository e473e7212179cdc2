"""Compiled segments on disk, so that a second process need not compile.

An entry holds machine code and a pickle, so it is read only from a folder that belongs to the user and that nobody
else can write to. The cache only saves time: whatever goes wrong with it, the segment is compiled instead.
"""

import functools
import hashlib
import os
import pickle
import platform
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import xxhash
from jax.experimental import serialize_executable

from graphrt import native
from graphrt.errors import GraphrtError
from graphrt.formats import system
from graphrt.runtime.devices import Device

DEFAULT_MEGABYTES = 1024
MAX_ENTRIES = 4096
_SUFFIX = ".segment"


def entry(device: Device, segment: str) -> Path | None:
    """Where the segment with this description belongs, or None if the cache is off."""
    if (folder := _folder()) is None:
        return None
    hardware = [(item.id, item.device_kind, item.client.platform_version) for item in device.jax_devices]
    settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
    key = repr((_software_and_processor(), hardware, device.targets, settings, segment))
    return folder / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


def load(path: Path, device: Device) -> tuple[Any, Any] | None:
    """(what was stored beside it, the executable), or None if the entry is absent or damaged."""
    try:
        content = path.read_bytes()
        if content[:16] != _checksum(path, content[16:]):
            return None
        cut, (code, inputs, outputs) = pickle.loads(content[16:])
        devices = device.jax_devices
        executable = serialize_executable.deserialize_and_load(code, inputs, outputs, devices[0].client, devices)
        os.utime(path)
    except Exception:
        return None
    return cut, executable


def store(path: Path, cut: Any, executable: Any) -> None:
    """Write an entry under another name and rename it, so that readers see all of it or nothing."""
    limit = _limit()
    with suppress(Exception):
        body = pickle.dumps((cut, serialize_executable.serialize(executable)))
        draft = path.with_stem(os.urandom(16).hex())  # If it stays behind, it is evicted in its turn.
        with system.create(draft) as file:
            file.write(_checksum(path, body) + body)
        system.replace(draft, path)
    with suppress(OSError):
        _evict(path.parent, limit)


def _checksum(path: Path, body: bytes) -> bytes:
    return xxhash.xxh3_128_digest(body, seed=xxhash.xxh3_64_intdigest(path.name.encode()))


def _evict(folder: Path, limit: int) -> None:
    """Keep the most recently used entries."""
    files = [(item.stat(), item.path) for item in os.scandir(folder) if item.name.endswith(_SUFFIX)]
    total = 0
    for count, (status, name) in enumerate(sorted(files, key=lambda file: -file[0].st_mtime_ns), 1):
        total += status.st_size
        if total > limit or count > MAX_ENTRIES:
            Path(name).unlink(missing_ok=True)


def _limit() -> int:
    text = os.environ.get("GRAPHRT_CACHE_MB") or DEFAULT_MEGABYTES
    try:
        return int(float(text) * 2**20)
    except (ValueError, OverflowError):
        raise GraphrtError(f"GRAPHRT_CACHE_MB is {text!r}. Set it to a number of megabytes, such as 1024.") from None


def _folder() -> Path | None:
    setting = os.environ.get("GRAPHRT_CACHE", "")
    if setting.lower() in ("off", "0"):
        return None
    try:
        base = Path(setting or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "graphrt")).expanduser()
        folder = base / "segments"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        is_private = system.is_private(folder)
    except (OSError, RuntimeError):
        return None
    if not is_private:
        warnings.warn(
            f"Other users can write to {folder}, so graphrt keeps no executables there. "
            "Run `chmod 700` on it, or set GRAPHRT_CACHE to a folder of your own.",
            stacklevel=1,
        )
        return None
    return folder


@functools.cache
def _software_and_processor() -> str:
    """graphrt's source and its extension stand for its version, so that an edited checkout never meets older code."""
    hasher = xxhash.xxh3_128()
    package = Path(__file__).parents[2]
    sources = [
        source for part in ("ir", "kernels", "cpu", "runtime") for source in sorted((package / part).rglob("*.py"))
    ]
    for source in sources + ([Path(native.kernels.__file__)] if native.kernels else []):
        hasher.update(source.read_bytes())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = jax.__version__, jaxlib.__version__, np.__version__, platform.python_version()
    return repr((hasher.hexdigest(), versions, platform.machine(), system.processor_features(), cores))
