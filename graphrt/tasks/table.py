"""The tasks, and which of them is meant. A task's module is imported when it is first needed."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphrt.errors import GraphrtError

if TYPE_CHECKING:
    from graphrt.tasks.options import Options
    from graphrt.tasks.source import Source
    from graphrt.tasks.task import Task

TASKS = (
    "arrays",
    "segmentation",
    "detection",
    "language_model",
    "tagging",
    "recognition",
    "embeddings",
    "multilabel",
    "regression",
    "classification",
)
"""The modules of `graphrt.tasks` that hold a task, in the order in which they are asked to recognise data."""

BY_LOSS = {"ctc": "recognition", "contrastive": "embeddings"}
CHOICES = (*(name for name in reversed(TASKS) if name != "arrays"), *BY_LOSS)


def task_named(name: str) -> "Task":
    if (name := BY_LOSS.get(name, name)) not in TASKS:
        raise GraphrtError(f"There is no task {name!r}. Give --task with one of {', '.join(CHOICES)}.")
    return replace(importlib.import_module(f"graphrt.tasks.{name}").TASK, name=name)


def task_for(source: "Source", data: Path | None, options: "Options", training: bool = False) -> "Task":
    """The task that is asked for; else the model's own, unless it is to learn another; else the one that fits."""
    from graphrt.tasks.options import refuse_unused

    own = None if training or source.recipe.task == "arrays" else source.recipe.task
    if data is not None and (arrays := task_named("arrays")).recognises(source, data, options):
        task: Task | None = arrays
    elif name := options.task or own:
        task = task_named(name)
    else:
        task = next((task for task in map(task_named, TASKS) if task.recognises(source, data, options)), None)
    if task is None:
        outputs = ", ".join(f"{item.name!r} ({item.type})" for item in source.model.program.outputs[:4])
        raise GraphrtError(
            f"The model does not say what its task is, and that does not follow from its outputs, {outputs}. "
            f"Give --task with one of {', '.join(CHOICES)}."
        )
    refuse_unused(options, task.options, task.name)
    return task
