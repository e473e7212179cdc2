"""Write a copy of an ONNX or Paddle model that holds other weights."""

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
        params = _weights(args.weights)
        if not params:
            raise GraphrtError(f"{args.weights} holds no weights, so there is nothing to export.")
        graphrt.export_weights(params, args.source, args.output)
    show(f"Wrote {args.output}: a copy of {args.source}, with {counted(len(params), 'tensor')} from {args.weights}.")


def _weights(path: str) -> dict[str, Any]:
    from graphrt.convert.load import read_model
    from graphrt.formats.reading import kind_at
    from graphrt.training.state import model_weights

    return model_weights(path) if kind_at(path) == "checkpoint" else read_model(path)[1]
