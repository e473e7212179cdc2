"""What a kind of data makes of a model: the model to write, the objective, and the examples."""

import json
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphrt.cli.terminal import counted, tell
from graphrt.convert.sniff import find_model
from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.training import heads
from graphrt.training.data.companions import class_names
from graphrt.training.data.labels import Labels
from graphrt.training.data.tables import Row
from graphrt.training.dataset import Dataset
from graphrt.training.tasks import Objective, class_weights_for, task_for

# The flags that only some kinds of data have a use for.
PICTURE_FLAGS = ("size", "mean", "std", "channel_order", "path_column")
TEXT_FLAGS = ("tokenizer", "max_length", "text_column")
LABEL_FLAGS = ("target", "ignore_label", "class_weights")
_SPECIAL_FLAGS = (*PICTURE_FLAGS, *TEXT_FLAGS, *LABEL_FLAGS, "flip", "crop", "dictionary", "old_dictionary", "classes")


@dataclass(frozen=True)
class Job:
    model: Model  # As it will be written, but for the weights.
    output: str
    objective: Callable[[Model, int], Objective]  # For that model or a variant of it, and a batch size.
    training: Dataset
    held_out: Dataset
    new_head: tuple[str, ...] = ()
    learning_rate: float = 1e-4


def require_flags(args: Namespace, data: str, tasks: Collection[str], flags: Collection[str]) -> None:
    """Refuse what would have no effect on this kind of data."""
    if args.task not in (None, *tasks):
        raise GraphrtError(f"--task {args.task} does not fit {data}. Use {' or '.join(tasks)}.")
    for flag in _SPECIAL_FLAGS:
        if flag not in flags and getattr(args, flag):
            raise GraphrtError(f"--{flag.replace('_', '-')} has no meaning for {data}. Leave it out.")


def model_file(args: Namespace) -> Path:
    return find_model(args.model).path


def split(args: Namespace, read: Callable[[Path], Dataset], by_class: bool = False) -> tuple[Dataset, Dataset]:
    """The examples to train on, and those that are held out."""
    examples = read(Path(args.data))
    if isinstance(args.validation, Path):
        return examples, read(args.validation)
    return examples.split(args.validation, args.seed, by_class)


def some(rows: Iterable[Row], path: Path, ignored: str | None = None) -> Iterator[Row]:
    """The rows whose last cell is not `ignored`. There must be one."""
    empty = True
    for row in rows:
        if row.cells[-1] != ignored:
            empty = False
            yield row
    if empty:
        raise GraphrtError(f"{path} has no examples.")


def labelled_job(
    model: Model,
    args: Namespace,
    read: Callable[[Path, Labels], Dataset],
    inputs: Mapping[str, Any],
    pooling: heads.Pooling,
) -> Job:
    """Classification or regression, with a label for each example. `inputs` is a batch to look at the outputs with."""
    output, sample = heads.chosen_output(model, inputs, args.fetch)
    head = heads.classifier_head(model, output, sample)
    old = class_names(model_file(args), model.metadata) if head else None
    old = old if head and len(old or ()) == head.classes else None
    regression, classes = args.task == "regression", list[str]()

    def with_targets(path: Path) -> Dataset:
        examples = read(path, labels := Labels())
        if regression:
            return replace(examples, targets=labels.quantities())
        labels.refuse_near_twins()
        classes[:] = classes or _classes(labels.classes(), old, path)
        return replace(examples, targets=labels.numbered(classes))

    training, held_out = split(args, with_targets, by_class=not regression)
    if head is None:
        headed = heads.with_head(model, output, sample, len(classes) or 1, pooling)
    elif regression and head.gives_probabilities:
        raise GraphrtError(
            f"{output!r} holds probabilities, which cannot fit quantities. Choose features with --fetch."
        )
    else:
        keep = [0 if head.classes == 1 else None] if regression else _kept(classes, old, head.classes)
        headed = heads.resized(model, output, head.classes, keep)
    if headed.remark:
        tell(headed.remark)
    if classes:
        shown = ", ".join(map(repr, classes[:12])) + ", ..." * (len(classes) > 12)
        tell(f"{len(classes):,} classes, in the order of the outputs: {shown}")
    model = with_metadata(headed.model, {"labels": json.dumps(classes, ensure_ascii=False)} if classes else {})
    objective = objective_for(args, headed.output, training, "regression" if regression else "classification")
    return Job(model, headed.output, objective, training, held_out, headed.weights)


def objective_for(
    args: Namespace, output: str, data: Dataset, kind: str | None, ignored: float | None = None
) -> Callable[[Model, int], Objective]:
    def objective(model: Model, size: int) -> Objective:
        task = task_for(model, output, data, size, kind, ignored)
        if args.class_weights is None:
            return task
        return replace(task, class_weights=class_weights_for(task, data, args.class_weights))

    return objective


def with_metadata(model: Model, entries: Mapping[str, str]) -> Model:
    return Model(model.program.with_metadata(model.metadata | dict(entries)), model.params, model.device)


def sample_size(model: Model) -> int:
    """The number of examples in a batch that only shows what the model gives."""
    first = (model.program.inputs[0].type.shape or (None,))[0]
    return first if isinstance(first, int) else 2


def _classes(found: list[str], old: list[str] | None, path: Path) -> list[str]:
    """The model's own classes keep their order."""
    if len(found) < 2:
        raise GraphrtError(
            f"{path} has {counted(len(found), 'label')}, {found[0]!r}. Classification needs two or more."
        )
    return old if old and sorted(old) == sorted(found) else found


def _kept(classes: Sequence[str], old: Sequence[str] | None, count: int) -> list[int | None]:
    """A class keeps its weights if the model has its name, or if the labels are just the numbers of its classes."""
    numbers = {name: number for number, name in enumerate(old or ())}
    if list(classes) == list(map(str, range(count))) and not numbers.keys() & set(classes):
        return list(range(count))
    return [numbers.get(name) for name in classes]
