"""Fine-tune a model on pictures, lines of text, texts, pairs of texts, or arrays.

The head follows the data's classes. The weights of the best epoch on held-out examples are written.
"""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphrt.cli import options
from graphrt.errors import GraphrtError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    add(
        "--data", required=True, metavar="DATA", help="a folder of classes; a label file; CSV, TSV, JSON Lines; an .npz"
    )
    add(
        "-o", "--output", metavar="OUT", help="a .grt, an .onnx, or a Paddle model's copy (default: NAME-finetuned.grt)"
    )
    tasks = ("classification", "regression", "ctc", "contrastive")
    add("--task", choices=tasks, help="(default: what the data and the model imply, but never contrastive)")
    add("--fetch", metavar="NAME", help="the output or inner value that the targets are for, if that is not plain")
    _add_data(parser.add_argument_group("columns and labels").add_argument)
    _add_pictures(parser.add_argument_group("pictures").add_argument)
    _add_texts(parser.add_argument_group("texts").add_argument)
    _add_weights(parser.add_argument_group("what to train").add_argument)
    _add_schedule(parser.add_argument_group("the run").add_argument)
    options.add_device(parser)


def run(args: Namespace) -> None:
    import jax

    from graphrt.cli.finetune.running import fine_tune

    try:
        with jax.enable_x64(True):  # 64-bit inputs and weights stay exact, as in `run`.
            fine_tune(args)
    except GraphrtError as error:
        raise GraphrtError(re.sub(r"`(fetch|lora|monitor)`", r"--\1", str(error))) from error


def _add_data(add: Any) -> None:
    add("--target", "--label-column", metavar="NAME", help="the column of labels, or the array of targets")
    add("--text-column", action="append", default=[], metavar="NAME", help="twice for pairs of texts")
    add("--path-column", metavar="NAME", help="that of the pictures' paths")
    add("--ignore-label", metavar="LABEL", help="a label that counts for nothing, such as -100")
    add("--class-weights", type=_weights, metavar="WEIGHTS", help="'balanced', or a number for each class, as in 1,5")
    add("--classes", type=_count, metavar="N", help="for an .npz: give the model a new head of so many classes")


def _add_pictures(add: Any) -> None:
    add("--size", type=_size, metavar="HEIGHT,WIDTH", help="(default: from the model, or the settings beside it)")
    add("--mean", type=_numbers, metavar="NUMBERS", help="one, or one for each channel, for pixels from 0 to 1")
    add("--std", type=_numbers, metavar="NUMBERS", help="what the pixels are divided by, after the mean is taken off")
    add("--channel-order", choices=("rgb", "bgr"), type=str.lower, help="(default: rgb, but bgr for lines of text)")
    add("--flip", action="store_true", help="mirror half of the training pictures")
    add("--crop", action="store_true", help="train on random parts of the pictures")
    add("--dictionary", type=Path, metavar="FILE", help="the characters to recognise, one on each line")
    add("--old-dictionary", type=Path, metavar="FILE", help="those that the model has now, if its files do not say")


def _add_texts(add: Any) -> None:
    add("--tokenizer", type=Path, metavar="FILE", help="(default: the tokenizer.json beside the model)")
    add("--max-length", type=_count, metavar="TOKENS", help="(default: the model's or the tokenizer's, or else 512)")
    add("--pooling", choices=("mean", "cls"), default="mean", help="of an encoder's tokens (default: mean)")


def _add_weights(add: Any) -> None:
    patterns: dict[str, Any] = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("--freeze", **patterns, help="parameters or layers to keep, such as '*layer1*'; may be repeated")
    add("--train-only", **patterns, help="parameters or layers to train, or 'head'; may be repeated")
    add("--lora", type=_count, metavar="RANK", help="train changes of this rank, and merge them into the weights")
    add("--training-mode", action="store_true", help="use and update the statistics of batches, and apply dropout")


def _add_schedule(add: Any) -> None:
    add("--validation", type=_held_out, default=0.2, metavar="SHARE|DATA", help="held-out examples (default: 0.2)")
    add("--epochs", type=_count, default=10, metavar="N", help="the most passes over the examples (default: 10)")
    add("--patience", type=options.natural, default=5, metavar="N", help="stop after N epochs without a gain; 0 never")
    add("--monitor", metavar="FIGURE", help="what makes an epoch the best, such as accuracy (default: loss)")
    add("--batch-size", type=_count, metavar="N", help="(default: 32, or the size that the model fixes)")
    add("--learning-rate", type=_rate, metavar="RATE", help="Adam's peak (default: 1e-4; arrays 3e-4; LoRA 1e-3)")
    add("--head-learning-rate", type=_rate, metavar="RATE", help="that of a new head (default: at least 3e-3)")
    add("--checkpoint", metavar="FILE", help="save here after each epoch, and resume from here")
    add("--plot", type=Path, metavar="FILE", help="draw the curves in a .png, .svg or .pdf")
    add("--recompute", action="store_true", help="take less memory and more time")
    add("--seed", type=options.natural, default=0, help="for the split, the order and random ops (default: 0)")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"[1-9]\d{0,4}( *[,x] *[1-9]\d{0,4})?", text):
        raise ArgumentTypeError(f"{text!r} is not a height and a width, such as 224,224")
    sides = re.findall(r"\d+", text)
    return int(sides[0]), int(sides[-1])


def _numbers(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        if all(map(math.isfinite, numbers := tuple(map(float, text.split(","))))):
            return numbers
    raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 0.5,0.5,0.5")


def _weights(text: str) -> str | tuple[float, ...]:
    with suppress(ArgumentTypeError):
        if text == "balanced" or (min(_numbers(text)) >= 0 and max(_numbers(text)) > 0):
            return text if text == "balanced" else _numbers(text)
    raise ArgumentTypeError(f"{text!r} is not 'balanced' or a list of weights from 0 up, such as 1,5")


def _rate(text: str) -> float:
    return _positive(text, math.inf, "a positive number, such as 1e-4")


def _held_out(text: str) -> float | Path:
    try:
        float(text.removesuffix("%"))
    except ValueError:
        return Path(text)
    return _positive(text, 1, "a share between 0 and 1, such as 0.2")


def _positive(text: str, limit: float, wanted: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < limit:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not {wanted}")
