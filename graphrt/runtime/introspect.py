"""The type of each value, the kernel of each op and what gets fused, found without running."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.extras import jax
from graphrt.forks import claim_jax
from graphrt.ir import DTYPES, Op, Program, Tensor, TensorType, dtype_name, verify
from graphrt.ir.claims import Claims
from graphrt.ir.graph import Graph
from graphrt.ir.inference import infer_types
from graphrt.kernels.checks import collecting
from graphrt.kernels.table import Kernel
from graphrt.passes.pipeline import Goal, optimize
from graphrt.passes.prune import feeding
from graphrt.passes.scalars import scalar_names, with_constants
from graphrt.runtime.devices import DeviceLike, resolve
from graphrt.runtime.dispatch import Env, kernels_for
from graphrt.runtime.inputs import refuse_unknown, seed_data
from graphrt.runtime.plan import custom_kernels


class Description(NamedTuple):
    """A value of which nothing is known is left out, and so is the kernel of an op that reads it."""

    types: dict[str, TensorType]
    kernels: dict[int, Kernel]  # The first candidate, by the op's position.


def describe(
    program: Program, shapes: Mapping[str, Sequence[int]] | None = None, device: DeviceLike = None
) -> Description:
    """Describe `program` for inputs of these shapes.

    Types are inferred. If that leaves one open, as after a user's op, and no input's shape is, the program is traced.
    """
    verify(program)
    refuse_unknown("input", shapes := shapes or {}, [item.name for item in program.inputs])
    program, targets = feeding(program.with_shapes(shapes), ()), resolve(device).targets
    types = infer_types(program)
    required = [item.type for item in program.inputs if not item.type.optional]
    if all(map(_is_fixed, required)) and not all(map(_is_fixed, types.values())):
        types |= _traced(program, {name: types[name] for name in program.arguments if _is_fixed(types[name])}, targets)
    kernels = {position: _first_kernel(op, types, targets) for position, op in enumerate(program.ops)}
    return Description(
        {name: type_ for name, type_ in types.items() if type_ != TensorType()},
        {position: kernel for position, kernel in kernels.items() if kernel},
    )


def count_fusions(program: Program, params: Mapping[str, Any], device: DeviceLike = None) -> Counter[str]:
    """How often the direct executor finds each fusion. `params` may lack any of the parameters."""
    program, graphs = feeding(program, ()), set[Graph]()
    scalars = {name: Tensor.of(params[name]) for name in scalar_names(program) if name in params}
    held = Claims((kernel.op, *kernel.key[1:]) for kernel in custom_kernels(resolve(device)))
    optimize(with_constants(program, scalars), Goal("direct"), held, lambda item, g: graphs.add(g))
    return sum((g.tally for g in graphs), Counter[str]())


def _is_fixed(type_: TensorType) -> bool:
    sizes = type_.shape is not None and all(isinstance(n, int) for n in type_.shape)
    return sizes and type_.dtype in DTYPES and not type_.sequence


def _first_kernel(op: Op, types: Mapping[str, TensorType], targets: Sequence[str]) -> Kernel | None:
    tensors = [types[name] for name in op.inputs if name and not types[name].sequence][:1]
    if any(type_.dtype is None for type_ in tensors):
        return None
    operands = [np.empty((), DTYPES[str(type_.dtype)]) for type_ in tensors]
    return next(iter(kernels_for(op, operands, targets)), None)


def _traced(program: Program, arguments: dict[str, TensorType], targets: tuple[str, ...]) -> dict[str, TensorType]:
    """Whatever follows a shape that depends on data is left out."""
    claim_jax()
    from graphrt.runtime.compiled.trace import TracingContext, semantics, trace_ops

    types = {}

    def visit(env: Env) -> None:
        ready = (i for i, op in enumerate(program.ops) if all(name in env for name in op.inputs if name))
        trace_ops(program, ready, env, TracingContext(targets, "apply", seed_data(0)), failed=lambda *_: None)
        for name, value in env.items():
            if hasattr(value, "dtype"):
                types[name] = TensorType(value.shape, dtype_name(value.dtype))

    abstract = {name: jax.ShapeDtypeStruct(t.shape, DTYPES[str(t.dtype)]) for name, t in arguments.items()}
    with jax.enable_x64(True), semantics("float32"), collecting(None):
        jax.eval_shape(visit, abstract)
    return types
