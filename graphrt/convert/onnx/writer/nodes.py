"""What an op's writer writes to. `op` adds one of our ops through its writer, and `node` adds an ONNX node."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from graphrt.convert.onnx.registry import CLASSICAL, MICROSOFT
from graphrt.convert.onnx.writer import opsets, protos
from graphrt.convert.onnx.writer.gaps import has_kernel
from graphrt.convert.onnx.writer.table import form_of
from graphrt.convert.onnx.writer.values import Body, Call, Node, Value
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Input, Program, TensorType, dtype_name
from graphrt.ir.inference import infer_types
from graphrt.ir.schema import SIGNATURES
from graphrt.kernels.folding import fold, surely_small
from graphrt.passes.prune import prune

MAX_FOLDED = 1024  # Elements. Larger constants are left for the runtime to compute.
VERSIONS = {MICROSOFT: 1, CLASSICAL: 3}
_TAKES_OPTIONALS = ("identity", "has_value", "unwrap", "if", "loop", "run_program")


class NodeWriter:
    def __init__(self, opset: int, domains: Sequence[str] = (), any_runtime: bool = False) -> None:
        self.opset, self.domains = opset, domains  # Those that the source used, if it was an ONNX model.
        self.any_runtime = any_runtime  # Else only what onnxruntime can load is written.
        self.body = Body([])  # The graph or subgraph that nodes are added to.
        self.depth = 0  # Of that subgraph.
        self._origin = ""
        self._serials = itertools.count(1)

    def value(self, type_: TensorType, **fields: Any) -> Value:
        if type_.dtype is not None:
            self.require(opsets.opset_for(type_.dtype), f"The dtype {type_.dtype}")
        return Value(self, type_, serial=next(self._serials), **fields)

    def require(self, opset: int, what: str) -> None:
        if self.opset < opset:
            raise opsets.NeedsOpset(opset, what)

    def constant(self, data: Any, dtype: str | None = None) -> Value:
        """Without `dtype`, Python's numbers are int64 or float64."""
        array = np.asarray(data, "int64" if isinstance(data, list | tuple | range) and not len(data) else None)
        array = array.astype(object) if array.dtype.kind == "U" else array
        with np.errstate(all="ignore"):
            array = array if dtype is None else array.astype(DTYPES[dtype])
        return self.value(TensorType(array.shape, dtype_name(array.dtype)), data=array)

    def vector(self, *parts: Any) -> Value:
        """Numbers, lists and values, joined into one vector of int64."""
        values = [x if isinstance(x, Value) else self.constant(np.ravel(x), "int64") for x in parts]
        values = values or [self.constant([])]
        return self.op("concat", *(value.flat().cast("int64") for value in values))

    def count(self, size: Any) -> Value:
        """0, 1, ... up to `size`."""
        return self.op("range", 0, self.vector(size).scalar(), 1)

    def op(self, kind: str, /, *operands: Any, **attrs: Any) -> Value:
        return self.ops(kind, *operands, outputs=1, **attrs)[0]

    def ops(self, kind: str, /, *operands: Any, outputs: int, **attrs: Any) -> tuple[Value, ...]:
        """An operand is a value, None where it is omitted, or data for a constant."""
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        if kind not in _TAKES_OPTIONALS:
            values = [self.op("unwrap", x) if x is not None and x.type.optional else x for x in values]
        attrs, first = {**SIGNATURES[kind].defaults, **attrs}, next(self._serials)
        if not (form := form_of(kind, any(x and x.is_complex for x in values))):
            raise GraphrtError(f"ONNX has no form for the op {kind!r}.")
        results = self._folded(kind, values, attrs) or form(self, values, attrs, outputs)
        results = tuple(results) if isinstance(results, tuple | list) else (results,)
        if len(results) < outputs:
            raise GraphrtError(f"It lists {outputs} results, but has {len(results)}.")
        for result in results:
            if result.serial > first:
                result.made_by[kind] = Call(tuple(values), attrs, results)
        return results[:outputs]

    def _folded(self, kind: str, values: Sequence[Value | None], attrs: Mapping[str, Any]) -> list[Value] | None:
        """The results of an op on small constants."""
        signature, arrays = SIGNATURES[kind], [x and x.data for x in values]
        if not signature.folds or "shaped" in signature.roles(len(values)) or not any(values):
            return None
        if any(x.data is None or x.data.size > MAX_FOLDED for x in values if x):
            return None
        if not surely_small(kind, arrays, attrs, MAX_FOLDED):
            return None
        with np.errstate(all="ignore"):
            results = fold(kind, arrays, attrs)
        return [self.constant(result) for result in (results if isinstance(results, tuple) else [results])]

    def node(self, op_type: str, /, *inputs: Any, **named: Any) -> Value:
        return self.nodes(op_type, *inputs, outputs=1, **named)[0]

    def nodes(self, op_type: str, /, *inputs: Any, outputs: int, **named: Any) -> tuple[Value, ...]:
        """A standard op. Each of `named` that is not None becomes an attribute or an input, as the opset has it.

        Operands of a dtype that the op lacks are widened, and its results are narrowed again.
        """
        schema = opsets.schema_of(op_type, self.opset)
        operands, attrs = self._placed(schema, inputs, named)
        refuse_complex(operands)
        self._refuse_unloadable(op_type)
        narrow = {}
        for index, x in enumerate(operands):
            if x is not None and not (x.type.sequence or x.type.optional):
                dtype = opsets.working_dtype(op_type, self.opset, index, x.dtype, self.any_runtime)
                if dtype != x.dtype:
                    operands[index], narrow[opsets.type_variable(schema, index)] = x.cast(dtype), x.dtype
        types = protos.result_types(schema, self.opset, operands, attrs, outputs)
        if narrow and any(type_.sequence or type_.optional for type_ in types):
            raise GraphrtError(f"{op_type} does not take {', '.join(narrow.values())}. Cast the operand first.")
        self._refuse_unloadable(op_type, *(type_.dtype for type_ in types if type_.dtype))
        return tuple(
            y.cast(narrow.get(opsets.type_variable(schema, index, output=True), y.dtype))
            for index, y in enumerate(self.add(op_type, operands, types, attrs))
        )

    def _refuse_unloadable(self, op_type: str, *results: str) -> None:
        for dtype in () if self.any_runtime else results or [""]:
            if not (runs_at := partial(has_kernel, op_type, dtype=dtype, is_data=False))(self.opset):
                raise opsets.unloadable(op_type, self.opset, dtype and f" to {dtype}", runs_at)

    def _placed(
        self, schema: OpSchema, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[list[Value | None], dict[str, Any]]:
        operands, attrs = list(inputs), {}
        places = [item.name for item in schema.inputs]
        for name, value in named.items():
            if value is None:
                continue
            if name in places:
                operands += [None] * (places.index(name) + 1 - len(operands))
                operands[places.index(name)] = value
            elif name in schema.attributes and (not isinstance(value, Value) or value.data is not None):
                value = value.data.tolist() if isinstance(value, Value) else value  # type: ignore[union-attr]
                attrs[name] = float(value) if schema.attributes[name].type == OpSchema.AttrType.FLOAT else value
            else:
                raise self._lacking(schema.name, name, computed=name in schema.attributes)
        while operands and operands[-1] is None:
            operands.pop()
        return [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands], attrs

    def _lacking(self, op_type: str, name: str, computed: bool) -> GraphrtError:
        def allows(schema: OpSchema) -> bool:
            return any(item.name == name for item in schema.inputs) or (name in schema.attributes and not computed)

        return opsets.needing(op_type, self.opset, f"ONNX's {op_type} with {'computed ' * computed}{name}", allows)

    def add(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        types: Sequence[TensorType],
        attrs: Mapping[str, Any],
        domain: str = "",
    ) -> list[Value]:
        """A node just as it is given, with results of these types."""
        results = [self.value(type_) for type_ in types]
        refuse_complex([*inputs, *results])
        self.body.nodes.append(Node(op_type, list(inputs), results, dict(attrs), domain, self._origin))
        return list(results)

    @contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        outer, self.body, self.depth = self.body, body, self.depth + 1
        try:
            yield body
        finally:
            self.body, self.depth = outer, self.depth - 1

    def call(self, program: Program, args: Sequence[Value]) -> list[Value]:
        """Write the ops of `program` here. `args` are its inputs, then its parameters."""
        if len(args) != len(program.arguments):
            raise GraphrtError(f"Its program takes {len(program.arguments)} values, but gets {len(args)}.")
        values, outer = dict(zip(program.arguments, args, strict=True)), self._origin
        inputs = tuple(Input(name, value.type) for name, value in values.items())
        program = prune(Program(inputs, (), program.ops, program.outputs))
        types = infer_types(program)
        for op in program.ops:
            self._origin, wanted = op.origin, max((i + 1 for i, name in enumerate(op.outputs) if name), default=0)
            try:
                results = self.ops(op.kind, *map(values.get, op.inputs), outputs=wanted, **op.attrs)
            except (GraphrtError, ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise _placed_at(op.label, error) from error
            for name, result in zip(op.outputs, results, strict=False):
                if name:
                    values[name] = result
                    result.refine(types[name])
                    if not result.name and (result.data is None or _keeps_name(op.kind, op.origin, result)):
                        result.name = name
        self._origin = outer
        return [values[output.value] for output in program.outputs]


def refuse_complex(values: Sequence[Value | None]) -> None:
    if any(x and x.is_complex for x in values):
        raise GraphrtError("It has no ONNX form for complex numbers.")


def _keeps_name(kind: str, origin: str, constant: Value) -> bool:
    """A reader takes a float with a name of its own for a weight, so only the source's integer tables keep theirs."""
    return kind == "constant" and not origin and "float" not in constant.dtype


def _placed_at(label: str, error: Exception) -> GraphrtError:
    if isinstance(error, opsets.NeedsOpset):
        return opsets.NeedsOpset(error.opset, f"{label}: {error.what}")
    return GraphrtError(f"{label}: {error}")
