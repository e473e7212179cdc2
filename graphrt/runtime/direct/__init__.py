"""The direct executor: one kernel after another on NumPy arrays. It compiles nothing, so any shape runs at once."""

from graphrt.runtime.direct.bound import BoundProgram
from graphrt.runtime.direct.tape import Settings

__all__ = ["BoundProgram", "Settings"]
