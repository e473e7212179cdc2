"""Fine-tune a model on pictures, lines of text, texts, pairs of texts, or arrays.

The head follows the data's classes. The best epoch's weights are written with the recipe, which `predict` goes by.
"""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphrt.cli import options, quantizing, task_flags
from graphrt.cli.task_flags import count, numbers
from graphrt.cli.terminal import show, show_table


def add_arguments(parser: ArgumentParser) -> None:
    task_flags.add_model(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="a .grt, an .onnx, or a Paddle model's copy (default: NAME-finetuned.grt)"
    )
    add = task_flags.add_data(parser)
    add("--class-weights", type=_weights, metavar="WEIGHTS", help="'balanced', or a number for each class, as in 1,5")
    add("--classes", type=count, metavar="N", help="for an .npz: give the model a new head of so many classes")
    add("--flip", action="store_true", help="mirror half of the training pictures")
    add("--crop", action="store_true", help="train on random parts of the pictures")
    add("--old-dictionary", metavar="FILE", help="the characters that the model has now, if its files do not say")
    _add_weights(parser.add_argument_group("what to train").add_argument)
    _add_schedule(parser.add_argument_group("the run").add_argument)
    quantizing.add_bounds(parser.add_argument_group("quantising the result").add_argument)


def run(args: Namespace) -> None:
    from graphrt.tasks.finetuning import tune
    from graphrt.tasks.writing import default_output

    output = args.output or default_output(args.model)
    tuned = tune(args.model, args.data, output=output, **task_flags.keywords(args, "data", "output"))
    before, after = tuned.before.figures, tuned.after.figures
    rows = [(name.replace("_", " "), f"{before[name]:.4g}", f"{after[name]:.4g}") for name in after]
    show_table([("held out", "before", "after"), *rows], right=(1, 2))
    for path in tuned.written:
        show(f"Wrote {path}")


def _add_weights(add: Any) -> None:
    patterns: dict[str, Any] = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("--freeze", **patterns, help="parameters or layers to keep, such as '*layer1*'; may be repeated")
    add("--train-only", **patterns, help="parameters or layers to train, or 'head'; may be repeated")
    add("--lora", type=int, metavar="RANK", help="train changes of this rank (default: 8 for a language model, else 0)")
    add("--training-mode", action="store_true", help="use and update the statistics of batches, and apply dropout")


def _add_schedule(add: Any) -> None:
    add("--validation", type=_held_out, metavar="SHARE|DATA", help="held-out examples (default: 0.2)")
    add("--epochs", type=count, metavar="N", help="the most passes over the examples (default: 10)")
    add("--patience", type=options.natural, metavar="N", help="stop after N epochs without a gain; 0 never")
    add("--monitor", metavar="FIGURE", help="what makes an epoch the best, such as accuracy (default: loss)")
    add("--learning-rate", type=_rate, metavar="RATE", help="Adam's peak (default: 1e-4; arrays 3e-4; LoRA 1e-3)")
    add("--head-learning-rate", type=_rate, metavar="RATE", help="that of a new head (default: at least 3e-3)")
    add("--checkpoint", metavar="FILE", help="save here after each epoch, and resume from here")
    add("--plot", type=Path, metavar="FILE", help="draw the curves in a .png, .svg or .pdf")
    add("--keep-worse", action="store_true", help="write the result even if it is worse than the source")
    add("--recompute", action="store_true", help="take less memory and more time")
    add("--seed", type=options.natural, default=0, help="for the split, the order and random ops (default: 0)")


def _weights(text: str) -> str | tuple[float, ...]:
    with suppress(ArgumentTypeError):
        if text == "balanced" or (min(numbers(text)) >= 0 and max(numbers(text)) > 0):
            return text if text == "balanced" else numbers(text)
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
