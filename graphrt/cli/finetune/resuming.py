"""Whether a checkpoint is that of this run. With other data or another split, its figures would mean nothing."""

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from graphrt.cli.finetune.job import Job
from graphrt.cli.terminal import counted, tell
from graphrt.errors import GraphrtError
from graphrt.ir.schema import is_random
from graphrt.training.origin import notes_in
from graphrt.training.state import losses_in
from graphrt.training.tasks import Objective

_AFRESH = "To start afresh, remove it or choose another --checkpoint."
_DATA = {"data": "other --data, or data that was prepared in another way", "held out": "other --validation data"}


def notes_for(args: Namespace, job: Job, size: int, edited: bool) -> dict[str, Any]:
    """What the checkpoint records about the run."""
    shared = not isinstance(args.validation, Path)
    weights = args.class_weights
    flags = {
        "--seed": args.seed,
        "--validation": args.validation if shared else "DATA",
        "--batch-size": size,
        "--ignore-label": args.ignore_label,
        "--class-weights": ",".join(map(str, weights)) if isinstance(weights, tuple) else weights,
        "--monitor": args.monitor or "loss",
    }
    digests = {"data": job.training.digest, "held out": None if shared else job.held_out.digest}
    return {"finetune": digests | flags, "edited": edited}


def check_checkpoint(args: Namespace, job: Job, objective: Objective, size: int, notes: dict[str, Any]) -> None:
    if not os.path.lexists(path := args.checkpoint):
        return
    losses, recorded = losses_in(path), notes_in(path).get("finetune", {})
    if not recorded:
        _check_first_loss(args, job, objective, size, losses)
    for key, value in notes["finetune"].items() if recorded else ():
        if (then := recorded.get(key)) != value:
            found = _DATA.get(key) or (f"no {key}" if then is None else f"{key} {then}")
            raise GraphrtError(f"{path} belongs to a run with {found}, and can only go on with the same. {_AFRESH}")
    done = len(losses) / job.training.batches_per_epoch(size)
    if done > args.epochs:
        raise GraphrtError(f"{path} has done {done:.4g} epochs, and --epochs is {args.epochs}. Raise it. {_AFRESH}")
    if done == args.epochs:
        tell(f"{path} has done all {counted(args.epochs, 'epoch')}, so nothing is trained. To go on, raise --epochs.")
    else:
        tell(f"Resuming from {path}, after {counted(int(done), 'epoch')}.")


def _check_first_loss(args: Namespace, job: Job, objective: Objective, size: int, losses: list[float]) -> None:
    """A checkpoint without notes still has the loss of its first batch, which depends on the data, split and order."""
    if not losses or any(map(is_random, job.model.program.ops)):
        return
    inputs, targets = next(job.training.shuffled(size, args.seed, [0]))
    outputs = objective.model.run(inputs, [objective.output])
    tolerance = 1e-4 if outputs[objective.output].dtype.itemsize >= 4 else 1e-2
    if not math.isclose(objective.loss(outputs, targets)[0], losses[0], rel_tol=tolerance, abs_tol=1e-6):
        raise GraphrtError(
            f"{args.checkpoint} belongs to a run with another model, --data, --seed, --validation or --batch-size: "
            f"its first batch was another one. {_AFRESH}"
        )
