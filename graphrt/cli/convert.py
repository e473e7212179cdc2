"""Convert an ONNX or Paddle model to a .grt, or a Paddle state dict to a checkpoint."""

import os
from argparse import ArgumentParser, Namespace

from graphrt.cli import options
from graphrt.cli.terminal import counted, progress, show, size_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=f"{options.MODEL_HELP}; or a .pdparams file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="NAME.grt, or NAME.safetensors for a state dict"
    )


def run(args: Namespace) -> None:
    from graphrt.formats.reading import kind_of, read_head

    options.refuse_overwrite(args.output, [args.source])
    if os.path.isfile(args.source) and kind_of(read_head(args.source)) == "pickle":
        _convert_state_dict(args)
    else:
        _convert_model(args)


def _convert_model(args: Namespace) -> None:
    from graphrt.convert.load import read_model
    from graphrt.formats.bundle import save_model

    with progress("Converting"):
        program, params = read_model(args.source)
    with progress("Saving"):
        save_model(program, params, args.output)
    size = size_of(sum(array.nbytes for array in params.values()))
    weights = f"{counted(len(params), 'tensor')} ({size}) in a checkpoint beside it" if params else "no weights"
    show(f"Wrote {args.output}: {counted(sum(1 for _ in program.walk()), 'op')}, and {weights}.")


def _convert_state_dict(args: Namespace) -> None:
    from graphrt.convert.paddle import read_state_dict
    from graphrt.formats.checkpoint import save_combine

    with progress("Converting"):
        params = read_state_dict(args.source)
        save_combine(params, args.output)
    size = size_of(sum(array.nbytes for array in params.values()))
    show(f"Wrote {args.output}: a checkpoint of {counted(len(params), 'tensor')} ({size}).")
