"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress


def usable_cores(proc: str = "/proc/self") -> int:
    """The cores that it may run on, or fewer if its control group, or one above that, has a lower CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError):  # Only Linux has control groups.
        for folder, files in _groups(proc):
            with suppress(OSError, ValueError):  # The group has no such file, or its quota is "max".
                quota, period = (int(word) for name in files for word in _read(f"{folder}/{name}").split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _groups(proc: str) -> Iterator[tuple[str, list[str]]]:
    """The folder of each group that the process lies in, with the files that hold its quota and its period."""
    entries = [line.split(":", 2) for line in _read(f"{proc}/cgroup").splitlines()]
    paths = {controller: path for _, controllers, path in entries for controller in controllers.split(",")}
    for line in _read(f"{proc}/mountinfo").splitlines():
        mount, _, described = line.partition(" - ")
        kind, *_, options = described.split(" ")
        if kind == "cgroup2" and "" in paths:
            path, files = paths[""], ["cpu.max"]
        elif kind == "cgroup" and "cpu" in options.split(",") and "cpu" in paths:
            path, files = paths["cpu"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        root, folder = mount.split(" ")[3:5]  # A container is often shown only its own part of the tree.
        root = root.rstrip("/") + "/"
        below = path[len(root) :].split("/") if path.startswith(root) and "/.." not in path else []
        yield from (("/".join([folder, *below[:depth]]), files) for depth in range(len(below) + 1))


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())
