"""A program as an ONNX model, and that model as a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import onnx

from graphrt.convert.onnx.metadata import describe, domains_of
from graphrt.convert.onnx.registry import all_lowerings
from graphrt.convert.onnx.source import MAX_FILE_BYTES
from graphrt.convert.onnx.tensors import raw_bytes, stored_size
from graphrt.convert.onnx.types import code_of
from graphrt.convert.onnx.writer import opsets, tidy
from graphrt.convert.onnx.writer.flow import Writer
from graphrt.convert.onnx.writer.naming import Serialiser
from graphrt.convert.onnx.writer.nodes import VERSIONS
from graphrt.convert.onnx.writer.table import form_of
from graphrt.convert.onnx.writer.values import Value
from graphrt.errors import GraphrtError
from graphrt.formats.neighbours import ONNX
from graphrt.formats.reading import PathLike
from graphrt.formats.together import replacing_model
from graphrt.ir import Output, Param, Program, TensorType, dtype_name, verify
from graphrt.ir.strings import holds_text
from graphrt.passes.prune import prune

_PAGE = 4096  # Runtimes can map external data that starts on a page.
_SMALLEST_EXTERNAL = 1024  # Bytes. Shape inference reads the smaller tensors, so they stay in the model's file.


@dataclass(frozen=True)
class OnnxModel:
    """`outline` is the model without its initializers, and `arrays` has those."""

    outline: onnx.ModelProto
    arrays: Mapping[str, np.ndarray]

    @property
    def opset(self) -> int:
        return self.outline.opset_import[0].version

    @property
    def is_large(self) -> bool:
        """Whether it is past protobuf's limit for one message."""
        sizes = (stored_size(_head(name, x)) + len(name.encode()) + 512 for name, x in self.arrays.items())
        return self.outline.ByteSize() + sum(sizes) >= MAX_FILE_BYTES

    def proto(self, data: BinaryIO | None = None, location: str = "") -> onnx.ModelProto:
        """The whole model. With `data`, the large tensors go to that file, which the model knows as `location`."""
        model = onnx.ModelProto()
        model.CopyFrom(self.outline)
        for name, array in self.arrays.items():
            model.graph.initializer.append(_head(name, array))
            if holds_text(array):
                continue
            tensor, raw = model.graph.initializer[-1], raw_bytes(array)
            if data is None or raw.size < _SMALLEST_EXTERNAL:
                tensor.raw_data = raw.tobytes()
                continue
            data.write(bytes(-data.tell() % _PAGE))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", data.tell()), ("length", raw.size)):
                tensor.external_data.add(key=key, value=str(value))
            data.write(raw.data)
        return model

    def save(self, path: PathLike) -> None:
        """All or nothing. The weights of a large model go to PATH.data."""
        with replacing_model(path, ONNX) as draft:
            if self.is_large:
                with draft.beside(location := f"{draft.path.name}.data") as file:
                    model = self.proto(file, location)
            else:
                model = self.proto()
            draft.file.write(model.SerializeToString())


def to_onnx(
    program: Program, params: Mapping[str, Any], opset: int | None = None, any_runtime: bool = False
) -> OnnxModel:
    """Without `opset`, it is the default one, or the first later one that has all that the program needs.

    What onnxruntime could not load is refused, unless the model is for `any_runtime`.
    """
    verify(program)
    if opset is not None and (type(opset) is not int or not opsets.OLDEST <= opset <= opsets.NEWEST):
        raise GraphrtError(f"The opset is a number from {opsets.OLDEST} to {opsets.NEWEST}, but got {opset!r}.")
    all_lowerings()
    _refuse_unwritable(program)
    needed, reason = opset or opsets.DEFAULT, None
    while True:
        try:
            model = _written(Writer(needed, domains_of(program), any_runtime), program, params)
        except opsets.NeedsOpset as error:
            needed, reason = error.opset, error
        else:
            if opset is not None and reason is not None:
                raise GraphrtError(f"{reason}, but opset {opset} was asked for. Choose {needed} or later.")
            return model


def _refuse_unwritable(program: Program) -> None:
    if not program.outputs:
        raise GraphrtError("The model has no outputs, and an ONNX model needs one.")
    missing = {op.kind: op for op in reversed(list(prune(program).walk())) if not form_of(op.kind)}
    if missing:
        raise GraphrtError(
            f"ONNX has no form for the {', or the '.join(missing[kind].label for kind in sorted(missing))}. "
            "Save the model as a .grt, or cut it before that op. An op of yours gets a form from @graphrt.onnx_form."
        )
    if untyped := [item.name for item in program.inputs if item.type.dtype is None]:
        raise GraphrtError(f"The input {untyped[0]!r} takes any dtype, and ONNX needs one. Declare it.")


def _written(g: Writer, program: Program, params: Mapping[str, Any]) -> OnnxModel:
    program, params = _constants_as_params(program, params)
    inputs = [g.value(type_, name=name) for name, type_ in program.inputs]
    weights = {name: g.value(type_, name=name, weights=params[name]) for name, type_, _ in program.params}
    for name, type_ in program.overrides:
        weights[name].type = replace(type_, dtype=weights[name].dtype)
    g.body.inputs = [*inputs, *(weights[item.name] for item in program.overrides)]
    names = {x: x.name for x in (*inputs, *weights.values())}
    results = g.call(program, list(names))
    g.body.outputs = [
        _output(g, output, result, names) for output, result in zip(program.outputs, results, strict=True)
    ]
    tidy.drop_dead_nodes(g.body)
    tidy.absorb_biases(g.body)
    tidy.drop_dead_nodes(g.body)
    domains = sorted({node.domain for body in tidy.walk(g.body) for node in body.nodes} - {""})
    imports = [
        onnx.helper.make_opsetid("", g.opset),
        *(onnx.helper.make_opsetid(domain, VERSIONS[domain]) for domain in domains),
    ]
    serialiser = Serialiser(names)
    outline = onnx.ModelProto(
        ir_version=onnx.helper.find_min_ir_version_for(imports[:1]),
        opset_import=imports,
        graph=serialiser.graph(g.body, "model"),
    )
    describe(outline, program)
    return OnnxModel(outline, serialiser.arrays)


def _constants_as_params(program: Program, params: Mapping[str, Any]) -> tuple[Program, Mapping[str, Any]]:
    """A constant that callers may feed is not one that anything can be computed from ahead."""
    fed = {item.name for item in program.overrides}
    arrays = {op.outputs[0]: op.attrs["value"].array for op in program.ops if not fed.isdisjoint(op.outputs)}
    added = tuple(Param(name, TensorType(x.shape, dtype_name(x.dtype)), False) for name, x in arrays.items())
    ops = tuple(op for op in program.ops if fed.isdisjoint(op.outputs))
    return replace(program, params=program.params + added, ops=ops), {**params, **arrays}


def _output(g: Writer, output: Output, value: Value, names: dict[Value, str]) -> Value:
    """The value that carries the output's name. This adds it to `names`."""
    if value.is_complex:
        raise GraphrtError(
            f"The output {output.name!r} is {value.dtype}, and ONNX has no ops for that. Return its parts as reals."
        )
    declared = output.type
    wanted = value.type if value.dtype else replace(declared, sequence=declared.sequence or value.type.sequence)
    wanted = replace(wanted, optional=declared.optional or value.type.optional)
    value = g.conformed(value, wanted)
    if names.get(value) != output.name:
        if output.name in names.values():
            raise GraphrtError(
                f"The output {output.name!r} has the name of an input or a weight, and ONNX needs another."
            )
        if value in names or value.data is not None:
            value = g.node("Identity", value)
        names[value] = output.name
        value.type = replace(value.type, shape=_output_shape(value.type.shape, declared.shape, bool(g.domains)))
    return value


def _output_shape(found: Sequence[Any] | None, declared: Sequence[Any] | None, trusted: bool) -> Any:
    """What was inferred, completed by what the source declared. The source's name for a dim wins.

    onnxruntime relies on a declared size, so only one that it has been relying on is `trusted`.
    """
    declared = declared and [n if trusted or isinstance(n, str) else None for n in declared]
    if found is None or declared is None or len(found) != len(declared):
        return found if found is not None or declared is None else tuple(declared)
    pairs = zip(found, declared, strict=True)
    return tuple(n if isinstance(n, str) or (m is None and n is not None) else m for m, n in pairs)


def _head(name: str, array: np.ndarray) -> onnx.TensorProto:
    """The tensor without its raw data, which strings do not have."""
    texts = [text.encode() for text in array.flat] if holds_text(array) else []
    return onnx.TensorProto(name=name, dims=array.shape, data_type=code_of(dtype_name(array.dtype)), string_data=texts)
