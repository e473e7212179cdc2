"""Some exporters store the numbers of a formula as parameters. Whoever knows their values can have them fused too."""

import math
from collections.abc import Mapping
from dataclasses import replace

from graphrt.ir import Op, Program, Tensor, is_float


def scalar_names(program: Program) -> list[str]:
    """The parameters that are one float, and are not trained."""
    frozen = (param for param in program.params if not param.trainable and is_float(param.type.dtype))
    return [param.name for param in frozen if math.prod(param.type.shape) == 1]  # type: ignore[arg-type]


def with_constants(program: Program, values: Mapping[str, Tensor]) -> Program:
    """Constants in the place of some parameters. The result holds only as long as those keep these values."""
    constants = tuple(Op("constant", (), (name,), {"value": value}) for name, value in values.items())
    params = tuple(param for param in program.params if param.name not in values)
    return replace(program, params=params, ops=constants + program.ops)
