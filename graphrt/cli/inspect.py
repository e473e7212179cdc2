"""Show what a model or a checkpoint holds."""

from argparse import ArgumentParser, Namespace

from graphrt.cli import options
from graphrt.errors import GraphrtError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="MODEL", help=f"{options.MODEL_HELP}; or a checkpoint or a .pdparams file")
    parser.add_argument("--ops", action="store_true", help="list the parameters and ops too, with their shapes")
    parser.add_argument("--kernels", action="store_true", help="show which kernel each op gets")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--svg", metavar="FILE.svg", help="draw the graph")
    options.add_shapes(parser)
    options.add_device(parser)


def run(args: Namespace) -> None:
    from graphrt.cli import contents
    from graphrt.formats.reading import kind_at

    if args.svg is not None and not args.svg.lower().endswith(".svg"):
        raise GraphrtError(f"Cannot write {args.svg}: the picture is an SVG, so end the name in .svg.")
    if kind_at(args.path) in ("checkpoint", "pickle"):
        contents.show_weights(args)
    else:
        contents.show_model(args)
