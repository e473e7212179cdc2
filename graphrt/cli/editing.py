"""The options of `graphrt convert` that edit the model on its way."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from graphrt.cli import quantizing
from graphrt.cli.terminal import progress, show, tell
from graphrt.errors import GraphrtError

if TYPE_CHECKING:
    from graphrt.ir import Program
    from graphrt.model import Model

_CHANGES_THE_GRAPH = ("from_value", "to_value", "dequantize", "free_size", "free_batch", "quantize")
_PADDLE_SUFFIXES = (".pdmodel", ".json", ".pdiparams", "__model__")


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("editing, in this order")
    values: Any = {"action": "append", "metavar": "NAME"}
    group.add_argument("--from-value", **values, help="a value that becomes an input; repeat it for every input")
    group.add_argument("--to-value", **values, help="a value that becomes an output; may be repeated")
    group.add_argument("--dequantize", action="store_true", help="turn a quantised model into a float one")
    group.add_argument("--free-size", action="store_true", help="let a model for one size of picture take others")
    group.add_argument("--free-batch", action="store_true", help="let a model with a fixed batch take any")
    group.add_argument(
        "--batch-axis",
        action="append",
        type=_batch_axis,
        metavar="INPUT=AXIS",
        help="for --free-batch: where an input has the batch, or none if all samples share it; may be repeated",
    )
    group.add_argument(
        "--classes", type=_count, metavar="N", help="give the head N fresh classes; a Paddle model may stay Paddle"
    )
    quantizing.add_arguments(parser)


def _batch_axis(text: str) -> tuple[str, int | None]:
    name, _, axis = text.rpartition("=")
    if not (name and re.fullmatch(r"-?[0-9]+|none", axis)):
        raise ArgumentTypeError(f"{text!r} is not INPUT=AXIS, such as state=1 or rate=none")
    return name, None if axis == "none" else int(axis)


def is_wanted(args: Namespace) -> bool:
    quantizing.check(args)
    if args.batch_axis and not args.free_batch:
        raise GraphrtError("--batch-axis is for --free-batch. Add that, or leave it out.")
    return any(getattr(args, name) for name in (*_CHANGES_THE_GRAPH, "classes"))


def stays_paddle(args: Namespace, format_: str) -> bool:
    """Whether the result goes back to Paddle: any name but that of a .grt or an ONNX file asks for it."""
    name = args.output.lower()
    if not is_wanted(args) or name.endswith((".grt", ".onnx")):
        return False
    flags = [f"--{name.replace('_', '-')}" for name in _CHANGES_THE_GRAPH if getattr(args, name)]
    if format_ == "paddle" and not flags:
        return True
    if name.endswith((*_PADDLE_SUFFIXES, os.sep)) or os.path.isdir(args.output):
        cause = f"{flags[0]} changes more than its head" if format_ == "paddle" else "the source is not a Paddle model"
        raise GraphrtError(f"Cannot write {args.output} for Paddle: {cause}. End the name in .onnx or .grt.")
    return False


def edited(args: Namespace, program: "Program", params: dict[str, Any]) -> tuple["Program", dict[str, Any]]:
    if not is_wanted(args):
        return program, params
    from graphrt.model import Model

    model = _edited(args, Model(program, params, "cpu"))
    return model.program, model.params


def _edited(args: Namespace, model: "Model") -> "Model":
    from graphrt import edit
    from graphrt.edit.schemes import scheme_of

    with progress("Editing"):
        if args.from_value or args.to_value:
            model = edit.cut(model, _names(args.from_value, model), _names(args.to_value, model))
        if args.dequantize:
            if scheme_of(model.program) is None:
                tell("The model is not quantised, so --dequantize changes nothing.")
            model = edit.dequantize(model)
        if args.free_size:
            model = edit.free_size(model)
        if args.free_batch:
            model = edit.free_batch(model, dict(args.batch_axis or ()))
        if args.classes:
            model = edit.resize_head(model, args.classes)
    if args.classes:
        tell("The head's classes start fresh, so the model needs training before it is of use.")
    return quantizing.quantized(args, model) if args.quantize else model


def write_paddle(args: Namespace, program: "Program", params: dict[str, Any]) -> None:
    from graphrt.convert.paddle import export_weights
    from graphrt.convert.sniff import find_model
    from graphrt.tasks.ecosystems.paddle import store_beside

    with progress("Saving"):
        export_weights(params, args.source, args.output, dict(program.metadata))
        store_beside(find_model(args.output).path, dict(program.metadata))
    show(f"Wrote {args.output}: the Paddle model, with a head of {args.classes}.")


def _names(given: list[str] | None, model: "Model") -> list[str] | None:
    """Several names may share a flag, with commas between them, unless the whole is a name."""
    from graphrt.edit.names import named_values

    known = named_values(model.program)
    return given and [name for item in given for name in ([item] if item in known else item.split(","))]


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 2**24:
        raise ArgumentTypeError(f"{text!r} is not a number of classes")
    return int(text)
