"""Arguments that several commands share."""

import argparse
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from graphrt.errors import GraphrtError

MODEL_HELP = "a .grt, .onnx, .pdmodel or Paddle .json file, a model's folder, or hf://OWNER/NAME[/FILE]"


def add_inputs(parser: Any) -> None:
    parser.add_argument(
        "--inputs",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="FILE.npz with an array for each input, NAME=FILE.npy, or FILE.npy for a model's only input",
    )
    add_shapes(parser)
    parser.add_argument("--seed", type=natural, default=0, help="for random inputs and random ops (default: 0)")


def add_shapes(parser: Any) -> None:
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=SIZES",
        help="an input's shape, such as x=1,3,48,320, or a dynamic dim's size, such as batch=8; may be repeated",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="one that `graphrt devices` lists (default: the first)")


def add_execution(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--executor", default="auto", help="auto (the default: direct on a CPU), direct or compiled")
    parser.add_argument("--threads", type=natural, metavar="N", help="for the native kernels (default: every core)")
    parser.add_argument("--precision", default="float32", help="float32 (the default), tf32 or bfloat16")
    parser.add_argument("--no-optimize", dest="optimize", action="store_false", help="run the program op for op")


def execution(args: argparse.Namespace) -> dict[str, Any]:
    """What `add_execution` has read, as arguments of `graphrt.load`."""
    return {name: getattr(args, name) for name in ("device", "executor", "threads", "optimize", "precision")}


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def share(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")


def refuse_overwrite(output: str, sources: Iterable[str | os.PathLike[str]]) -> None:
    if os.path.isfile(output) and any(os.path.isfile(path) and os.path.samefile(output, path) for path in sources):
        raise GraphrtError(f"Cannot write {output}: this command reads it. Choose another name.")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[\[(]?(\d{1,18}( *[,x] *\d{1,18})*,?)?[\])]?", sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name with sizes, such as x=1,3,48,320 or batch=8")
    return name, tuple(map(int, re.findall(r"\d+", sizes)))
