"""Type inference: each value's dtype, rank and known dims, found in one sweep without running anything.

What it says holds in every run that succeeds. What is not certain is left open, as is all about a user's op.
"""

from collections.abc import Collection

from graphrt.ir import Program, TensorType
from graphrt.ir.inference import Inference, infer
from graphrt.passes.types import classical, elementwise, indexing, layers, rearranging, sequences, special

__all__ = [
    "Inference",
    "classical",
    "elementwise",
    "indexing",
    "infer",
    "infer_types",
    "layers",
    "rearranging",
    "sequences",
    "special",
]


def infer_types(program: Program, opaque: Collection[str] = ()) -> dict[str, TensorType]:
    """The type of every value of a whole program. `infer` also has constants, and the types inside sub-programs."""
    return infer(program, opaque).types
