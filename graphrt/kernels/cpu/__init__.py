"""The forms of convolution and matrix product that XLA's CPU back end runs well. The optimiser emits their ops."""

from graphrt.kernels.cpu import ops  # noqa: F401
from graphrt.kernels.cpu.xla import compiler_options

__all__ = ["compiler_options"]
