"""Write a copy of an ONNX or Paddle model that holds other weights."""

import warnings
from argparse import ArgumentParser, Namespace
from typing import Any

import graphrt
from graphrt.cli import options
from graphrt.cli.terminal import counted, progress, show
from graphrt.errors import GraphrtError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="a .grt or a checkpoint, with all of the weights or some")
    parser.add_argument("--source", required=True, metavar="MODEL", help="the ONNX or Paddle model to copy")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="a file, folder or prefix, as MODEL is")


def run(args: Namespace) -> None:
    options.refuse_overwrite(args.output, [args.weights])
    with progress("Exporting"):
        params = _weights(args.weights, args.source)
        if not params:
            raise GraphrtError(f"{args.weights} holds no weights, so there is nothing to export.")
        graphrt.export_weights(params, args.source, args.output)
    show(f"Wrote {args.output}: a copy of {args.source}, with {counted(len(params), 'tensor')} from {args.weights}.")


def _weights(path: str, source: str) -> dict[str, Any]:
    from graphrt.convert.load import read_model
    from graphrt.formats.reading import kind_at
    from graphrt.training.origin import extra_in, notes_in
    from graphrt.training.state import model_weights

    if kind_at(path) != "checkpoint":
        return read_model(path)[1]
    if notes_in(path).get("edited"):
        raise GraphrtError(
            f"{path} is from a run that changed more than the model's weights, such as its head or its labels. "
            "Run the same `graphrt finetune` again: it resumes from this file, and writes the whole result."
        )
    if extra := extra_in(path):
        warnings.warn(
            f"The run also trained {', '.join(map(repr, extra))}, which the model has no place for, so the copy lacks "
            f"them. They stay in {path}. To ship a head, add it with graphrt.edit.chain, or use `graphrt finetune`.",
            stacklevel=2,
        )
    return model_weights(path, lambda: read_model(source))
