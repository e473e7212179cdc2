"""A kernel that only JAX can run, such as a user's, is compiled by itself, as a program of one op."""

import contextvars
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from graphrt.ir import Input, Op, Output, Program, TensorType
from graphrt.kernels.base import Value
from graphrt.runtime.compiled import Compiler
from graphrt.runtime.compiled.driver import Driver
from graphrt.runtime.direct.context import FOLDER, base_key
from graphrt.runtime.dispatch import kernels_for
from graphrt.runtime.exact import exact


def jitted_where_needed(op: Op, body: Callable[..., Any] | None, compiler: Compiler) -> Callable[..., Any]:
    """`body`, if there is one, serves the operands that no user's kernel fits."""
    outputs = tuple(name or f"%dropped{index}" for index, name in enumerate(op.outputs))
    inputs = tuple(Input(name, TensorType()) for name in dict.fromkeys(op.inputs) if name)
    program = Program(inputs, (), (replace(op, outputs=outputs),), tuple(Output(name, name) for name in outputs))
    driver = Driver(program, compiler)

    @exact
    def compiled(args: tuple[Value, ...], seed: Any, folder: Any) -> tuple[Value, ...]:
        results = driver.run({name: arg for name, arg in zip(op.inputs, args, strict=True) if name}, seed, folder)
        return tuple(jax.tree.map(np.asarray, results))

    def call(*args: Value) -> Any:
        if body and all(kernel.builtin for kernel in kernels_for(op, args, compiler.device.targets)):
            return body(*args)
        return contextvars.Context().run(compiled, args, base_key() if driver.random else None, FOLDER.get())

    return call
