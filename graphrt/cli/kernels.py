"""List the kernel table, or one op's signature and kernels."""

from argparse import ArgumentParser, Namespace

from graphrt.cli.terminal import show, show_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", metavar="OP", help="an op's name, such as conv")


def run(args: Namespace) -> None:
    import graphrt.cpu.direct  # noqa: F401  Registers the native kernels.
    from graphrt.ir.schema import every_signature, signature_of
    from graphrt.kernels.table import KERNELS

    if args.op is not None:
        show(f"{signature_of(args.op)}\n")
    kinds = sorted(every_signature()) if args.op is None else [args.op]
    rows = [(kind, *key, kernel.name) for kind in kinds for key, kernel in sorted(KERNELS[kind].items())]
    show_table([("op", "target", "dtype", "layout", "function"), *rows])
