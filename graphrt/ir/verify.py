"""The one verifier: every program that is built, loaded or run has passed it."""

import inspect
import weakref
from collections.abc import Iterable

from graphrt.errors import GraphrtError
from graphrt.ir.dtypes import DTYPES, dtype_name, is_inexact
from graphrt.ir.program import Op, Program, TensorType
from graphrt.ir.schema import signature_of

MAX_OPS = 1_000_000
MAX_NESTING = 32
MAX_RANK = 32

# Programs are immutable, so one that passed stays valid. Each has its (op count, depth) here, under its identity:
# hashing a program takes longer than verifying it.
_passed: dict[int, tuple[int, int]] = {}


def verify(program: Program) -> None:
    """Raise a GraphrtError unless names are assigned once, before use, and every op fits its signature."""
    if not isinstance(program, Program):
        raise GraphrtError(
            f"Expected a Program, but got a {type(program).__name__}. "
            "Use `model.program`, `Builder.build()` or `load_program(path)`."
        )
    _verify(program)


def _verify(program: Program) -> tuple[int, int]:
    if id(program) in _passed:
        return _passed[id(program)]
    defined: set[str] = set()
    for name, type_ in (*program.inputs, *(param[:2] for param in program.params)):
        _define(defined, [name], "An input or parameter", allow_empty=False)
        _check_type(name, type_)
    for name, type_, trainable in program.params:
        if type_.dtype is None or type_.shape is None or not all(type(n) is int for n in type_.shape):
            raise GraphrtError(f"Parameter {name!r} has type {type_}. A parameter needs a dtype and fixed sizes.")
        if type_.dtype == "string" or type_.keys:
            raise GraphrtError(f"Parameter {name!r} has type {type_}. A parameter holds numbers: use a constant.")
        if trainable and not is_inexact(type_.dtype):
            raise GraphrtError(f"Parameter {name!r} is {type_.dtype}, so it cannot be trainable.")
    count, depth = len(program.ops), 0
    for op in program.ops:
        _check_op(op, defined)
        for inner in op.subprograms:
            inner_count, inner_depth = _verify(inner)
            count, depth = count + inner_count, max(depth, inner_depth + 1)
    if count > MAX_OPS or depth > MAX_NESTING:
        raise GraphrtError(
            f"The program has {count:,} ops, nested {depth} deep. The limits are {MAX_OPS:,} and {MAX_NESTING}."
        )
    _define(set(), [output.name for output in program.outputs], "The list of outputs", allow_empty=False)
    for output in program.outputs:
        _check_type(output.name, output.type)
        if output.value not in defined:
            raise GraphrtError(f"Output {output.name!r} is the value {output.value!r}, which nothing defines.")
    _check_overrides(program)
    _passed[id(program)] = count, depth
    weakref.finalize(program, _passed.pop, id(program), None)
    return count, depth


def _define(defined: set[str], names: Iterable[str], where: str, *, allow_empty: bool) -> None:
    for name in names:
        if not isinstance(name, str) or not (name or allow_empty):
            raise GraphrtError(f"{where} has the name {name!r}. A name is a string that is not empty.")
        if name in defined:
            raise GraphrtError(f"{where} defines {name!r} a second time. Give each value a name of its own.")
        if name:
            defined.add(name)


def _check_type(name: str, type_: TensorType) -> None:
    if type_.dtype is not None:
        DTYPES[dtype_name(type_.dtype)]  # From here on NumPy knows it by its name, as a caller who feeds it expects.
    if type_.keys is not None and (type_.keys not in ("int64", "string") or type_.dtype is None):
        raise GraphrtError(f"{name!r} is a {type_}. A dict has int64 or string keys, and values of one dtype.")
    shape = type_.shape or ()
    if len(shape) > MAX_RANK or not all(n is None or type(n) is str or (type(n) is int and n >= 0) for n in shape):
        raise GraphrtError(
            f"{name!r} has the shape {list(shape)}. A shape has up to {MAX_RANK} dims, "
            "and each is a size, a name or None."
        )


def _check_op(op: Op, defined: set[str]) -> None:
    """Check the op against its signature, and add its results to `defined`."""
    signature, inputs = signature_of(op.kind), op.inputs
    operands, checks, (places, names) = signature.operands, signature.checks, signature.required
    if len(inputs) > len(operands) and not (operands and operands[-1].variadic):
        raise GraphrtError(f"{op.label} has {len(inputs)} operands, which is too many for {signature}.")
    for index in places:
        if index >= len(inputs) or not inputs[index]:
            raise GraphrtError(f"{op.label} lacks the operand {operands[index].name!r} of {signature}.")
    for name in inputs:
        if name not in defined and name != "":
            raise GraphrtError(f"{op.label} reads {name!r}, which no input, parameter or earlier op defines.")
    for name, value in op.attrs.items():
        if name not in checks:
            raise GraphrtError(f"{op.label} has the attribute {name!r}, which is not part of {signature}.")
        if not checks[name](value):
            expected = inspect.formatannotation(signature.attributes[name].annotation).replace("Literal", "one of ")
            raise GraphrtError(f"{op.label} has {name}={value!r}, which is not supported. It takes {expected}.")
    for name in names:
        if name not in op.attrs:
            raise GraphrtError(f"{op.label} lacks the attribute {name!r} of {signature}.")
    if signature.validate:
        try:
            signature.validate(**signature.defaults | dict(op.attrs))
        except GraphrtError as error:
            raise GraphrtError(f"{op.label}: {error}") from error
    for name in op.outputs:
        if type(name) is not str or name in defined:
            _define(defined, [name], op.label, allow_empty=True)
        elif name:
            defined.add(name)


def _check_overrides(program: Program) -> None:
    if not program.overrides:
        return
    fixed = {param.name for param in program.params}
    fixed.update(name for op in program.ops if op.kind == "constant" for name in op.outputs)
    for name, type_ in program.overrides:
        _check_type(name, type_)
        if name not in fixed:
            raise GraphrtError(f"{name!r} is listed as an override, but it is neither a parameter nor a constant.")
