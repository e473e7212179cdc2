"""The flags that finetune, predict and evaluate share. Each is the keyword of the same name in Python."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from typing import Any

from graphrt.cli import options
from graphrt.cli.terminal import tell
from graphrt.tasks.table import CHOICES


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    add_recipe(parser)
    options.add_execution(parser)


def add_recipe(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the task").add_argument
    add(
        "--task", choices=CHOICES, metavar="TASK", help=f"{', '.join(CHOICES)} (default: what the model and data imply)"
    )
    add("--fetch", metavar="NAME", help="the output or inner value that holds the scores, if that is not plain")
    add("--batch-size", type=count, metavar="N", help="(default: the task's, or the size that the model fixes)")
    add("--threshold", type=float, metavar="SCORE", help="the least score of a label or a box that counts")

    add = parser.add_argument_group(
        "preparing pictures (default: the model's recipe, or the files beside it)"
    ).add_argument
    add("--size", type=_size, metavar="HEIGHT,WIDTH")
    add("--mean", type=numbers, metavar="NUMBERS", help="one, or one for each channel, for pixels from 0 to 1")
    add("--std", type=numbers, metavar="NUMBERS", help="what the pixels are divided by, after the mean is taken off")
    add("--channel-order", choices=("rgb", "bgr"), type=str.lower)
    add("--dictionary", metavar="FILE", help="the characters to recognise, one on each line")

    add = parser.add_argument_group("preparing texts (default: the same)").add_argument
    add("--tokenizer", metavar="FILE", help="a tokenizer.json")
    add("--max-length", type=count, metavar="TOKENS")
    add("--pooling", choices=("mean", "cls", "max", "last"), help="of an encoder's tokens")
    add("--text-column", action="append", metavar="NAME", help="of a table; twice for pairs of texts")


def add_data(parser: ArgumentParser, required: bool = True) -> Any:
    """Returns the function that adds a flag to the same group."""
    add = parser.add_argument_group("the data").add_argument
    add(
        "--data",
        required=required,
        metavar="DATA",
        help="a folder of classes; a label file; data.yaml, COCO or VOC; CSV, TSV, JSON Lines; an .npz",
    )
    add("--target", "--label-column", metavar="NAME", help="the column of labels, or the array of targets")
    add("--path-column", metavar="NAME", help="that of the pictures' paths")
    add("--ignore-label", metavar="LABEL", help="a label that counts for nothing, such as -100")
    return add


def add_generation(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("generating text").add_argument
    add("--max-tokens", type=count, metavar="N", help="the most to generate (default: 256)")
    add(
        "--temperature", type=float, metavar="T", help="0, the default, takes the likeliest token; more draws at random"
    )
    add("--top-k", type=int, metavar="K", help="draw from only so many of the likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the fewest tokens that have this probability together")
    add("--repetition-penalty", type=float, metavar="FACTOR", help="above 1, against tokens that have occurred")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--seed", type=int, help="for the same draws again")


def keywords(args: Namespace, *own: str) -> dict[str, Any]:
    """The flags but `own`, which the command reads itself."""
    given = {name: value for name, value in vars(args).items() if name not in ("command", "model", *own)}
    return {"progress": True, "report": tell} | given


def count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def numbers(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        if all(map(math.isfinite, found := tuple(map(float, text.split(","))))):
            return found
    raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 0.5,0.5,0.5")


def _size(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"[1-9]\d{0,4}( *[,x] *[1-9]\d{0,4})?", text):
        raise ArgumentTypeError(f"{text!r} is not a height and a width, such as 224,224")
    sides = re.findall(r"\d+", text)
    return int(sides[0]), int(sides[-1])
