"""What a session says about its model, in onnxruntime's words."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from graphrt.ir import Dim, Input, Output, Program, TensorType

_SPELLINGS = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0", "float4_e2m1fn": "float4e2m1"}
_NO_VERSION = 2**63 - 1


def element_name(dtype: str | None) -> str:
    """ONNX's name for one of our dtypes."""
    return "undefined" if dtype is None else _SPELLINGS.get(dtype, dtype.replace("_", ""))


class NodeArg:
    """An input or an output. Most programs read only its name, so its type is worked out when it is asked for."""

    def __init__(self, name: str, find_type: Callable[[], TensorType]) -> None:
        self.name, self._find_type = name, find_type

    @functools.cached_property
    def _type(self) -> TensorType:
        return self._find_type()

    @property
    def type(self) -> str:
        text = f"tensor({element_name(self._type.dtype)})"
        text = f"map({self._type.keys},{text})" if self._type.keys else text
        text = f"seq({text})" if self._type.sequence else text
        return f"optional({text})" if self._type.optional else text

    @property
    def shape(self) -> list[Dim]:
        """Empty for a scalar, an unknown rank, a sequence and a map."""
        return [] if self._type.sequence or self._type.keys else list(self._type.shape or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


def metadata_of(program: Program) -> ModelMetadata:
    about = dict(program.about)
    keys = ("description", "domain", "graph_description", "graph_name", "producer_name")
    texts = {key: about.get(key, "") for key in keys}
    return ModelMetadata(dict(program.metadata), version=int(about.get("version", _NO_VERSION)), **texts)


def node_args(program: Program, folds: bool) -> tuple[list[NodeArg], list[NodeArg], list[NodeArg]]:
    """The inputs, the outputs, and the initializers that may be fed. Only if `folds` are computed shapes followed."""
    names = _source_names(program)

    @functools.cache
    def inferred() -> Mapping[str, TensorType]:
        from graphrt.ir.inference import infer_types

        return infer_types(program if folds else _without_shapes(program))

    def type_of(item: Input | Output) -> TensorType:
        declared = _named(item.type, names.get(item.name))
        return declared if isinstance(item, Input) else _merged(declared, inferred()[item.value])

    inputs, outputs, overrides = (
        [NodeArg(item.name, functools.partial(type_of, item)) for item in items]
        for items in (program.inputs, program.outputs, program.overrides)
    )
    return inputs, outputs, overrides


def with_sizes(program: Program, sizes: Mapping[str, int]) -> Program:
    """`program` with the dims of these names fixed."""
    names = _source_names(program)

    def fixed(name: str, type_: TensorType) -> TensorType:
        if (shape := _named(type_, names.get(name)).shape) is None or type_.shape is None:
            return type_
        return replace(type_, shape=tuple(sizes.get(str(n), dim) for n, dim in zip(shape, type_.shape, strict=True)))

    inputs = tuple(item._replace(type=fixed(item.name, item.type)) for item in program.inputs)
    outputs = tuple(item._replace(type=fixed(item.name, item.type)) for item in program.outputs)
    return replace(program, inputs=inputs, outputs=outputs)


def _without_shapes(program: Program) -> Program:
    """The program with each `shape` as an input."""
    shapes = [Input(op.outputs[0], TensorType((None,), "int64")) for op in program.ops if op.kind == "shape"]
    ops = tuple(op for op in program.ops if op.kind != "shape")
    return replace(program, inputs=(*program.inputs, *shapes), ops=ops)


def _source_names(program: Program) -> dict[str, list[str]]:
    return json.loads(dict(program.about).get("onnx_dims", "{}"))


def _named(type_: TensorType, names: list[str] | None) -> TensorType:
    """With the names that the importer dropped, such as "?". Programs take a string, and not None, as an open dim."""
    if not names or type_.shape is None or len(names) != len(type_.shape):
        return type_
    shape = tuple(name if dim is None and name else dim for dim, name in zip(type_.shape, names, strict=True))
    return replace(type_, shape=shape)


def _merged(declared: TensorType, found: TensorType) -> TensorType:
    """What the file claims about an output, completed by inference. A claim that inference refutes is dropped."""
    if declared.dtype is None:
        declared = replace(found, shape=declared.shape)
    if declared.shape is None or found.shape is None:
        return replace(declared, shape=found.shape if declared.shape is None else declared.shape)
    if len(declared.shape) != len(found.shape):
        return replace(declared, shape=None)
    pairs = list(zip(declared.shape, found.shape, strict=True))
    if any(type(a) is int and type(b) is int and a != b for a, b in pairs):
        return replace(declared, shape=tuple(a if a == b else None for a, b in pairs))
    return replace(declared, shape=tuple(b if a is None or type(b) is int else a for a, b in pairs))
