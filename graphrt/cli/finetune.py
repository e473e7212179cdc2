"""Fine-tune a model on arrays of inputs and targets, for classification or regression.

Batch norm and dropout stay in inference mode.
"""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import graphrt
from graphrt.cli import options
from graphrt.cli.terminal import counted, progress, show, show_table, tell
from graphrt.errors import GraphrtError

_SUFFIXES = (".onnx", ".pdmodel", ".json", ".pdiparams")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    add("--data", required=True, metavar="FILE.npz", help="an array for each input, and one of targets")
    add("-o", "--output", metavar="OUT", help="a .grt, or a copy in the model's format (default: NAME-finetuned.grt)")
    add("--target", metavar="NAME", help="the array of targets (default: the one that is not an input)")
    add("--fetch", metavar="NAME", help="the output or inner value that the targets are for, if that is not plain")
    add("--task", choices=("classification", "regression"), help="(default: what the targets and the last op imply)")
    add("--validation", type=_share, default=0.2, metavar="SHARE", help="of the examples, held out (default: 0.2)")
    add("--epochs", type=_count, default=10, metavar="N", help="passes over the examples (default: 10)")
    add("--batch-size", type=_count, metavar="N", help="(default: 32, or the size that the model fixes)")
    add("--learning-rate", type=_rate, default=3e-4, metavar="RATE", help="Adam's, at its peak (default: 3e-4)")
    add("--freeze", action="append", default=[], metavar="PATTERN", help="parameters to keep; may be repeated")
    add("--checkpoint", metavar="FILE", help="save here after each epoch, and resume from here")
    add("--recompute", action="store_true", help="take less memory and more time")
    add("--seed", type=options.natural, default=0, help="for the split, the order and random ops (default: 0)")
    options.add_device(parser)


def run(args: Namespace) -> None:
    import jax

    destination = _destination(args)
    with progress("Loading the model"):
        model = graphrt.load(args.model, args.device)
    with jax.enable_x64(True):  # 64-bit inputs and weights stay exact, as in `run`.
        params = _fine_tuned(model, args)
    if destination.suffix.lower() == ".grt":
        graphrt.Model(model.program, params, model.device).save(destination)
    else:
        graphrt.export_weights(params, args.model, destination)
    show(f"Wrote {destination}")


def _fine_tuned(model: "graphrt.Model", args: Namespace) -> dict[str, Any]:
    from graphrt.cli.arrays import read_npz
    from graphrt.training.dataset import batch_size_for, dataset_for
    from graphrt.training.tasks import optimizer_for, output_program, task_for

    arrays = read_npz(args.data)
    needed = output_program(model.program, args.fetch, arrays if args.target is None else [args.target])
    examples = dataset_for(needed, arrays, args.target)
    training, held_out = examples.split(args.validation, args.seed)
    size = batch_size_for(needed, args.batch_size, len(training))
    epoch = training.batches_per_epoch(size)
    optimizer = optimizer_for(args.learning_rate, args.epochs * epoch)
    with progress("Scoring the model"):
        task = task_for(model, needed.outputs[0].name, examples, size, args.task)
        before = task.figures(task.model, held_out, size)
    show(f"{task.description}: {counted(len(training), 'example')} to train on, {len(held_out):,} held out.")
    if args.checkpoint and os.path.lexists(args.checkpoint):
        tell(f"Resuming from {args.checkpoint}. To start afresh, as for other data, remove it.")
    params = graphrt.train(
        task.model,
        task.loss,
        training.shuffled(size, args.seed),
        optimizer,
        steps=args.epochs * epoch,
        fetch=[task.output],
        freeze=args.freeze,
        recompute=args.recompute,
        checkpoint=args.checkpoint,
        checkpoint_every=epoch,
        seed=args.seed,
    ).params
    after = task.figures(graphrt.Model(task.model.program, params, model.device), held_out, size)
    rows = [(name, f"{before[name]:.4g}", f"{after[name]:.4g}") for name in before]
    show_table([("held out", "before", "after"), *rows], right=(1, 2))
    loss = next(iter(before))
    if not after[loss] < before[loss]:
        tell(f"graphrt: warning: The held-out {loss} did not fall. Try another --learning-rate, or fewer --epochs.")
    return params


def _destination(args: Namespace) -> Path:
    """Where the result goes. A mistake here must show now, and not after hours of training."""
    from graphrt.convert.sniff import find_model
    from graphrt.formats.durable import refuse_replacing

    format_, source = find_model(args.model)
    name = source.parent.resolve().name if os.path.isdir(args.model) or not source.suffix else source.stem
    path = Path(args.output or f"{name}-finetuned.grt")
    suffix, is_folder = path.suffix.lower(), format_ == "paddle" and path.is_dir()
    overwrites = is_folder and path.samefile(source.parent)
    with suppress(GraphrtError):
        overwrites = overwrites or find_model(path).path.samefile(source)
    if overwrites:
        raise GraphrtError(f"Cannot write {path}: it is the model itself, which is never changed. Choose another name.")
    if args.checkpoint and os.path.realpath(args.checkpoint) == os.path.realpath(path):
        raise GraphrtError(f"Cannot write {path}: it is the checkpoint too. Choose another name.")
    options.refuse_overwrite(str(path), [args.data])

    own = {"graphrt": ".grt", "onnx": ".onnx", "paddle": source.suffix.lower()}[format_]
    if suffix not in (".grt", own) and (format_ != "paddle" or suffix in _SUFFIXES):
        endings = " or ".join(dict.fromkeys(filter(None, (own, ".grt")))) + ", or give a folder" * (format_ == "paddle")
        raise GraphrtError(f"Cannot write {path}: the result keeps the format of {source}. End the name in {endings}.")
    if path.is_dir() and suffix in (".grt", ".onnx"):
        raise GraphrtError(f"Cannot write {path}: it is a folder. Choose another name.")
    if format_ == "paddle" and path.is_file() and suffix not in (".grt", *_SUFFIXES) and path.name != source.name:
        raise GraphrtError(f"Cannot write {path}: it is a file, and a Paddle model is several. Choose another name.")
    if suffix in (".grt", ".onnx"):
        refuse_replacing(path, suffix)
    folder = path if is_folder else path.parent
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise GraphrtError(f"Cannot write {path}: {folder} is not a folder that can be written to.")
    return path


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _rate(text: str) -> float:
    return _positive(text, math.inf, "a positive number, such as 1e-4")


def _share(text: str) -> float:
    return _positive(text, 1, "a share between 0 and 1, such as 0.2")


def _positive(text: str, limit: float, wanted: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < limit:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not {wanted}")
