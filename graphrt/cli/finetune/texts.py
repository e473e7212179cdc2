"""The jobs for texts: with a label each, or in pairs that belong together."""

import functools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphrt.cli.finetune import job
from graphrt.cli.terminal import tell
from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.training import heads
from graphrt.training.contrastive import Pairs
from graphrt.training.data.columns import labelled_texts, text_pairs
from graphrt.training.data.companions import beside
from graphrt.training.data.labels import Labels
from graphrt.training.data.tables import Finder, Row, read_table
from graphrt.training.data.texts import Encoder, inputs_by_role, read_texts
from graphrt.training.dataset import Dataset


def texts_job(model: Model, args: Namespace) -> job.Job:
    inputs = inputs_by_role(model.program.inputs)
    pairs = args.task == "contrastive"
    flags = job.TEXT_FLAGS if pairs else (*job.TEXT_FLAGS, *job.LABEL_FLAGS)
    job.require_flags(args, "pairs" if pairs else "texts", ("classification", "regression", "contrastive"), flags)
    if len(args.text_column) not in ((0, 2) if pairs else (0, 1, 2)):
        raise GraphrtError(f"Give --text-column {'twice' if pairs else 'once, or twice for pairs'}.")
    if (tokenizer := args.tokenizer or beside(job.model_file(args), "tokenizer.json")) is None:
        raise GraphrtError("The model takes tokens, and there is no tokenizer.json beside it. Give --tokenizer.")
    encoder = Encoder(tokenizer, inputs, args.max_length)
    if "mask" not in inputs and not encoder.fixed:
        tell("graphrt: warning: The model has no input for a mask, so it will see the padding of short texts.")
    sample = encoder.padded([np.zeros((2, 2), int)] * job.sample_size(model), encoder.fixed or min(8, encoder.longest))
    pooling = heads.Pooling(args.pooling, encoder.mask)
    if pairs:
        return _pairs_job(model, args, encoder, sample, pooling)

    def read(path: Path, labels: Labels) -> Dataset:
        def texts() -> Iterator[list[str]]:
            find = functools.partial(labelled_texts, texts=args.text_column, label=args.target)
            for where, cells in _rows(path, find, args.ignore_label):
                labels.add(cells[-1], where)
                yield cells[:-1]

        return read_texts(texts(), encoder, apart=False)

    return job.labelled_job(model, args, read, sample, pooling)


def _pairs_job(model: Model, args: Namespace, encoder: Encoder, inputs: dict, pooling: heads.Pooling) -> job.Job:
    output, sample = heads.chosen_output(model, inputs, args.fetch)

    def read(path: Path) -> Dataset:
        rows = _rows(path, functools.partial(text_pairs, texts=args.text_column), None)
        return read_texts((row.cells for row in rows), encoder, apart=True)

    def objective(model: Model, size: int) -> Pairs:
        if size < 2:
            raise GraphrtError("Contrastive training compares the pairs of a batch, so a batch needs two or more.")
        return Pairs(*heads.with_pooling(model, output, sample, pooling))

    training, held_out = job.split(args, read)
    if len(held_out) < 2:
        raise GraphrtError("One held-out pair has no rival to be told from. Raise --validation, or give more pairs.")
    return job.Job(model, output, objective, training, held_out)


def _rows(path: Path, find: Finder, ignored: str | None) -> Iterator[Row]:
    if path.is_dir():
        raise GraphrtError(f"{path} is a folder, but the model takes texts. Give a CSV, TSV or JSON Lines file.")
    names, rows = read_table(path, find)
    tell(f"Reading the columns {', '.join(map(repr, names))} of {path}.")
    return job.some(rows, path, ignored)
