"""The command line.

A command is a module with a docstring (its help), `add_arguments(parser)` and `run(args)`. It imports JAX, and all that
needs JAX, only inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import graphrt
from graphrt.cli.terminal import tell
from graphrt.errors import GraphrtError

COMMANDS = (
    "finetune",
    "predict",
    "evaluate",
    "generate",
    "convert",
    "run",
    "inspect",
    "profile",
    "export",
    "devices",
    "kernels",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tell(f"graphrt: warning: {message}")
            _ = graphrt.load  # The first use of a public name registers the ops and loads the plugins.
            args.command.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (GraphrtError, OSError, MemoryError) as error:
        tell(f"graphrt: error: {'Out of memory. ' * isinstance(error, MemoryError)}{error}")
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell(f"graphrt: error: {message}. See `{self.prog} --help`.")
        raise SystemExit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="graphrt", description=graphrt.__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"graphrt {graphrt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"graphrt.cli.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        command.set_defaults(command=module)
        module.add_arguments(command)
    return parser
