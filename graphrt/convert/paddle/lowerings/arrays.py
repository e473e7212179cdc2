"""Tensor arrays, and the small ops that surround branches and loops."""

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import DType, Vars, lowers
from graphrt.ir import Builder, Program


@lowers("create_array")
def create_array(s: BlockBuilder, *, dtype: DType = None) -> Var:
    return s.op("sequence")


@lowers("array_write", "write_to_array(Out, X, I)")
def array_write(s: BlockBuilder, array: Var, x: Var, i: Var) -> Var:
    return s.op("sequence_put", array, x, s.reshape(i))


@lowers("array_read slice_array_dense", "read_from_array(X, I)")
def array_read(s: BlockBuilder, array: Var, i: Var) -> Var:
    return s.op("sequence_at", array, s.reshape(i))


@lowers("slice_array")
def slice_array(s: BlockBuilder, array: Var, starts: Var, ends: Var) -> Var:
    return s.op("sequence_slice", array, starts, ends)


@lowers("array_length", "lod_array_length")
def array_length(s: BlockBuilder, array: Var) -> Var:
    return s.scalar_as_declared(s.op("sequence_length", array))


@lowers("array_to_tensor", "tensor_array_to_tensor")
def array_to_tensor(s: BlockBuilder, array: Var, *, axis: int = 0, use_stack: bool = False) -> Var:
    return s.op("sequence_concat", array, axis=axis, new_axis=use_stack)


@lowers("array_pop")
def array_pop(s: BlockBuilder, array: Var, *, index: int) -> tuple[Var, Var]:
    return s.op("sequence_erase", array, index), s.op("sequence_at", array, index)


@lowers("", "select_input(X, Mask)")
def select_input(s: BlockBuilder, choices: Vars, mask: Var) -> Var:
    def pick(index: int) -> Program:
        b = Builder()
        b.output("0", [b.input("a"), b.input("b")][index])
        return b.build()

    result = choices[0]
    for index, choice in enumerate(choices[1:], 1):
        result = s.op("if", s.math("equal", mask, index), result, choice, then=pick(1), otherwise=pick(0))
    return result


@lowers("assert", "assert(Cond, Data)")
def assert_(s: BlockBuilder, condition: Var, data: Vars = ()) -> tuple[()]:
    """An assertion has no result, and is not checked."""
    return ()
