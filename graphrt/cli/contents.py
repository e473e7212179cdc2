"""What `graphrt inspect` prints, as text and as JSON."""

import json
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from graphrt.cli.feeds import shapes_from
from graphrt.cli.picture import draw
from graphrt.cli.terminal import counted, progress, show, show_table, size_of
from graphrt.convert.load import read_model
from graphrt.convert.sniff import find_model
from graphrt.errors import GraphrtError
from graphrt.formats.checkpoint import read_checkpoint, read_header
from graphrt.formats.durable import refuse_replacing, write_bytes
from graphrt.formats.program_file import read_program_file
from graphrt.formats.reading import kind_at
from graphrt.ir import DTYPES, Input, Op, Program, Tensor, TensorType, dtype_name
from graphrt.ir.program import format_program
from graphrt.kernels.table import Kernel
from graphrt.runtime.introspect import Description, count_fusions, describe


def show_weights(args: Namespace) -> None:
    if args.kernels or args.shape or args.svg:
        raise GraphrtError(f"{args.path} holds weights but no program. Give a model, or leave out the option.")
    unreadable: dict[str, str] = {}
    with progress("Reading"):
        if kind_at(args.path) == "pickle":
            from graphrt.convert.paddle import read_state_dict

            types = {name: TensorType(a.shape, dtype_name(a.dtype)) for name, a in read_state_dict(args.path).items()}
            format_, metadata = "paddle state dict", {}
        else:
            header = read_header(args.path)
            read_checkpoint(args.path, header.tensors, place=lambda name, array: None)  # Verifies them, one at a time.
            types = {name: entry.type for name, entry in header.tensors.items()}
            unreadable = dict(header.unreadable)
            format_, metadata = "graphrt checkpoint" if header.checksum else "safetensors", header.metadata
    if args.json:
        tensors = [_named(*item) for item in types.items()]
        more = {"unreadable": unreadable} if unreadable else {}
        return _show_json(
            format=format_, parameters=_totals(types.values()), tensors=tensors, metadata=metadata, **more
        )
    show(f"{args.path}: {format_}{', checksums verified' * format_.startswith('graphrt')}; {_total(types.values())}")
    _section("Tensors", list(types.items()))
    _section("Tensors of dtypes that graphrt does not read", list(unreadable.items()))
    _section("Metadata", list(metadata.items()))


def show_model(args: Namespace) -> None:
    with progress("Reading"):
        format_, path = find_model(args.path)
        program, has_weights = read_program_file(path) if format_ == "graphrt" else (None, True)
        program, params = read_model(path) if has_weights or program is None else (program, {})
        fusions = count_fusions(program, params, args.device).most_common()
    found = Description({}, {})
    if args.ops or args.kernels or args.shape or args.svg:
        shapes = shapes_from(args.shape, program)
        inputs = tuple(Input(name, replace(type_, shape=shapes.get(name))) for name, type_ in program.inputs)
        with progress("Working out shapes"):
            found = describe(program := replace(program, inputs=inputs), device=args.device)
    if args.svg:
        refuse_replacing(args.svg, ".svg")
        write_bytes(args.svg, draw(program, found.types).encode())
    outputs = {name: found.types.get(value, type_) for name, value, type_ in program.outputs}
    counts = Counter(op.kind for op in program.walk())
    weights = [param.type for param in program.params]
    trainable = [param.type for param in program.params if param.trainable]
    if args.json:
        fields = {
            "format": format_,
            "inputs": [_named(*item) for item in program.inputs],
            "overrides": [_named(*item) for item in program.overrides],
            "outputs": [_named(*item) for item in outputs.items()],
            "parameters": _totals(weights),
            "trainable": _totals(trainable),
            "op_counts": dict(counts.most_common()),
            "fused": dict(fusions),
            "metadata": dict(program.metadata),
        }
        return _show_json(**fields, **{"program": _program_json(program, found)} if args.ops or args.kernels else {})
    show(f"{path}: {format_} {'model' if has_weights or not weights else 'program, saved without its weights'}")
    _section("Inputs", program.inputs)
    _section("Outputs", list(outputs.items()))
    _section("Parameters", [("all", _total(weights)), ("trainable", _total(trainable))])
    _section("Metadata", [(key, _shortened(text)) for key, text in program.metadata])
    _section(f"Ops ({counts.total():,})", [(f"{count:,}", kind) for kind, count in counts.most_common()], right=[0])
    _section("Fused by the direct executor", [(f"{count:,}", label) for label, count in fusions], right=[0])
    if args.ops:
        show(f"\n{format_program(program, found.types)}")
    if args.kernels:
        rows = [(_name(op), op.kind, *_kernel(found.kernels.get(i))) for i, op in enumerate(program.ops)]
        _section("Kernels", rows)


def _section(title: str, rows: Collection[tuple[Any, ...]], right: Collection[int] = ()) -> None:
    if rows:
        show(f"\n{title}")
        show_table(rows, right, indent="  ")


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:60]}... ({len(text):,} characters)"


def _name(op: Op) -> str:
    return op.origin or next(iter(op.outputs), "")


def _kernel(kernel: Kernel | None) -> tuple[str, str]:
    return ("?", "") if kernel is None else (str(kernel.key), kernel.name)


def _totals(types: Collection[TensorType]) -> dict[str, int]:
    sizes = [(math.prod(type_.shape), DTYPES[str(type_.dtype)].itemsize) for type_ in types]  # type: ignore[arg-type]
    return {"tensors": len(sizes), "values": sum(n for n, _ in sizes), "bytes": sum(n * size for n, size in sizes)}


def _total(types: Collection[TensorType]) -> str:
    tensors, values, size = _totals(types).values()
    return f"{counted(values, 'value')} in {counted(tensors, 'tensor')}, {size_of(size)}"


def _show_json(**fields: Any) -> None:
    print(json.dumps(fields, indent=1, allow_nan=False))  # ASCII only, so it is safe on a terminal too.


def _named(name: str, type_: TensorType) -> dict[str, Any]:
    return {"name": name, **{key: value for key, value in asdict(type_).items() if value or key != "keys"}}


def _program_json(program: Program, found: Description) -> dict[str, Any]:
    return {
        "inputs": [_named(*item) for item in program.inputs],
        "params": [_named(name, type_) | {"trainable": trainable} for name, type_, trainable in program.params],
        "ops": [_op_json(op, found.types, found.kernels.get(i)) for i, op in enumerate(program.ops)],
        "outputs": [{"name": name, "value": value} for name, value, _ in program.outputs],
    }


def _op_json(op: Op, types: Mapping[str, TensorType], kernel: Kernel | None) -> dict[str, Any]:
    return {
        "kind": op.kind,
        "origin": op.origin,
        "inputs": op.inputs,
        "outputs": [_named(name, types.get(name, TensorType())) for name in op.outputs],
        "attributes": {name: _attribute_json(value) for name, value in op.attrs.items()},
        "kernel": kernel and {**kernel.key._asdict(), "function": kernel.name},
    }


def _attribute_json(value: Any) -> Any:
    if isinstance(value, Program):
        return _program_json(value, Description({}, {}))
    if isinstance(value, Tensor):
        return {"shape": value.shape, "dtype": value.dtype}
    if isinstance(value, tuple):
        return [_attribute_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
