"""The job for an .npz file of inputs and targets."""

import math
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from graphrt.cli.arrays import read_npz
from graphrt.cli.finetune.job import LABEL_FLAGS, Job, objective_for, require_flags
from graphrt.cli.terminal import tell
from graphrt.edit.head import head_of
from graphrt.errors import GraphrtError
from graphrt.ir.graph import Graph
from graphrt.model import Model
from graphrt.passes.prune import fetching
from graphrt.training import heads
from graphrt.training.dataset import batch_size_for, dataset_for
from graphrt.training.tasks import output_program, task_for


def arrays_job(model: Model, args: Namespace) -> Job:
    require_flags(args, "arrays", ("classification", "regression"), (*LABEL_FLAGS, "classes"))
    arrays, ignored = read_npz(args.data), _number(args.ignore_label)
    needed = output_program(model.program, args.fetch, arrays if args.target is None else [args.target])
    headed = heads.Headed(model, output := needed.outputs[0].name)
    if args.classes:
        old = head_of(Graph(fetching(model.program, [output]))).classes
        headed = heads.resized(model, output, old, [None] * args.classes)
        tell(headed.remark)
    training = examples = dataset_for(needed, arrays, args.target)
    if isinstance(args.validation, Path):
        try:
            held_out = dataset_for(needed, read_npz(args.validation), args.target)
            task_for(headed.model, output, held_out, batch_size_for(needed, None, len(held_out)), args.task, ignored)
        except GraphrtError as error:
            raise GraphrtError(f"--validation {args.validation}: {error}") from error
    else:
        training, held_out = examples.split(args.validation, args.seed)
    objective = objective_for(args, output, training, args.task, ignored)
    return Job(headed.model, output, objective, training, held_out, headed.weights, learning_rate=3e-4)


def _number(label: str | None) -> float | None:
    with suppress(ValueError):
        if label is None or math.isfinite(float(label)):
            return None if label is None else float(label)
    raise GraphrtError(f"--ignore-label is {label!r}, but an array's labels are numbers, such as -100.")
