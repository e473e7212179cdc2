"""The jobs for pictures: with a label each, or with the line of text that each shows."""

import functools
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphrt.cli.finetune import job
from graphrt.cli.terminal import tell
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir.graph import Graph
from graphrt.model import Model
from graphrt.passes.flow import Flow
from graphrt.passes.heads import Head, find_heads
from graphrt.training import heads
from graphrt.training.ctc import Lines
from graphrt.training.data import companions, dictionary
from graphrt.training.data.columns import labelled_pictures
from graphrt.training.data.labels import Labels
from graphrt.training.data.pictures import in_folders, located, read_pictures
from graphrt.training.data.preprocessing import Preprocessing, preprocessing_for
from graphrt.training.data.tables import Row, read_tabbed, read_table
from graphrt.training.dataset import Dataset
from graphrt.training.tasks import giving_logits


def pictures_job(model: Model, args: Namespace) -> job.Job:
    require("PIL.Image", extra="pictures")
    if args.task == "ctc" or (args.task is None and not Path(args.data).is_dir() and _reads_lines(model, args)):
        return _lines_job(model, args)
    flags = (*job.PICTURE_FLAGS, *job.LABEL_FLAGS, "flip", "crop")
    job.require_flags(args, "pictures with labels", ("classification", "regression"), flags)
    how = _preprocessing(model, args, line=False)

    def read(path: Path, labels: Labels) -> Dataset:
        return read_pictures(job.some(_rows(path, args, lines=False), path, args.ignore_label), how, labels.add)

    pooling = heads.Pooling(args.pooling, channels_last=how.layout == "nhwc")
    return job.labelled_job(model, args, read, how.inputs([None] * job.sample_size(model)), pooling)


def _reads_lines(model: Model, args: Namespace) -> bool:
    """Whether the model is a recogniser: it has characters, or gives probabilities for each of a row of columns."""
    if args.dictionary or args.old_dictionary or companions.characters(job.model_file(args), model.metadata):
        return True
    flow = Flow(model.program)
    found, output = find_heads(Graph(model.program)), model.program.outputs[0]
    head = found[output.name]
    return isinstance(head, Head) and head.gives_probabilities and len(flow.shape(output.value) or ()) == 3


def _lines_job(model: Model, args: Namespace) -> job.Job:
    job.require_flags(args, "lines of text", ("ctc",), (*job.PICTURE_FLAGS, "target", "dictionary", "old_dictionary"))
    how, size = _preprocessing(model, args, line=True), job.sample_size(model)
    output, sample = heads.chosen_output(model, how.inputs([None] * size), args.fetch)
    if sample.ndim != 3 or len(sample) != size:
        raise GraphrtError(
            f"For {size} pictures {output!r} has shape {list(sample.shape)}, but a recogniser gives "
            "[pictures, columns, classes]. Choose such a value with --fetch."
        )
    entries, keep = _characters(model, args, sample.shape[2])
    classes = ["", *entries, " "][: len(keep)]

    def read(path: Path) -> Dataset:
        texts = dictionary.Transcripts(classes, sample.shape[1])
        examples = read_pictures(job.some(_rows(path, args, lines=True), path), how, texts.add)
        return replace(examples, targets=texts.padded())

    headed = heads.resized(model, output, sample.shape[2], keep)
    if headed.remark:
        tell(headed.remark)
    is_listed = headed.model.metadata.get("character", "").splitlines() == entries
    model = job.with_metadata(headed.model, {} if is_listed else {"character": "\n".join(entries)})

    def objective(model: Model, _: int) -> Lines:
        logits = giving_logits(model, output)
        if logits is model and sample.min() >= 0 and np.allclose(sample.sum(-1), 1, atol=0.01):
            raise GraphrtError(
                f"{output!r} holds probabilities, but not from a softmax op. Name the logits with --fetch."
            )
        return Lines(logits, output)

    return job.Job(model, output, objective, *job.split(args, read), headed.weights)


def _characters(model: Model, args: Namespace, count: int) -> tuple[list[str], list[int | None]]:
    """The dictionary of the result, and for each of its classes the one that it starts from."""
    if args.old_dictionary:
        known: list[str] | None = dictionary.read_dictionary(args.old_dictionary)
    else:
        known = companions.characters(job.model_file(args), model.metadata)
    old = dictionary.classes_of(known, count) if known else None
    if known and not old:
        raise GraphrtError(
            f"The model has {count:,} classes, but {args.old_dictionary or 'its own dictionary'} has "
            f"{len(known):,} lines, which with the blank and the space make {len(known) + 2:,}. "
            "Give the dictionary that it was trained with as --old-dictionary."
        )
    entries = dictionary.read_dictionary(args.dictionary) if args.dictionary else known
    if entries is None:
        raise GraphrtError("The model's files do not say which characters it reads. Give them with --dictionary.")
    if entries == known or (not known and len(entries) + 2 == count):
        return entries, list(range(count))
    if not known:
        tell("The model's files do not list its characters, so these start fresh. --old-dictionary keeps them.")
    return entries, dictionary.kept_classes(["", *entries, " "], old, count)


def _rows(path: Path, args: Namespace, lines: bool) -> Iterable[Row]:
    if path.is_dir():
        if lines:
            raise GraphrtError(
                f"{path} is a folder. Give a file whose lines hold a picture's path, a tab and its text."
            )
        return in_folders(path)
    find = functools.partial(labelled_pictures, path=args.path_column, label=args.target, lines=lines)
    plain = lines and path.suffix.lower() not in (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
    return located(read_tabbed(path) if plain else read_table(path, find)[1], path)


def _preprocessing(model: Model, args: Namespace, line: bool) -> Preprocessing:
    config, source = companions.picture_settings(job.model_file(args))
    flags = {name: getattr(args, name) for name in ("size", "mean", "std", "flip", "crop") if getattr(args, name)}
    flags |= {"bgr": args.channel_order == "bgr"} if args.channel_order else {}
    how = preprocessing_for(model.program.inputs[0], config, flags, line)
    tell(f"Pictures are {how}{f' (see {source})' if config else ''}. Prepare them so for the result too.")
    return how
