"""Fold and pack weights with NumPy. Compiling that work takes longer than doing it, often by seconds."""

from collections import Counter

import numpy as np

from graphrt.formats.buffers import frozen_copy
from graphrt.ir import Program
from graphrt.ir.schema import SIGNATURES, attributes_of
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.table import KERNELS, Key
from graphrt.runtime.devices import to_host
from graphrt.runtime.trace import Env


def prepare_on_host(program: Program, params: Env) -> list[np.ndarray] | None:
    """The outputs, aligned so that a CPU shares them. None if that takes XLA, which also words any error."""
    if not all(SIGNATURES[op.kind].folds for op in program.ops):
        return None
    env = {param.name: to_host(params[param.name]) for param in program.params}
    outputs = [output.value for output in program.outputs]
    reads, kept = Counter(name for op in program.ops for name in op.inputs), set(outputs)
    try:
        for op in program.ops:
            with on_numpy():
                results = KERNELS[op.kind][Key()]([env.get(name) for name in op.inputs], attributes_of(op))
            for name, result in zip(op.outputs, results if isinstance(results, tuple) else [results], strict=False):
                if name:
                    env[name] = frozen_copy(np.asarray(result)) if name in kept else result
            reads.subtract(op.inputs)
            for name in set(op.inputs) - kept:
                if not reads[name]:
                    env.pop(name, None)
    except Exception:
        return None
    return [env[name] for name in outputs]
