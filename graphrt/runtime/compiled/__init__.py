"""The compiled executor: a program is traced through the kernel table, and XLA compiles it for each signature."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphrt.ir import Program
from graphrt.runtime.devices import Device


class Compiler(NamedTuple):
    """All that decides how a program's segments are compiled."""

    device: Device
    precision: str
    persistent: bool  # Whether executables may go to the disk cache, which cannot see changes in users' kernels.
    on_compile: Callable[[Program, Any], None] | None = None  # For the profiler, which also needs ops labelled.
