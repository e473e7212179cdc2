"""The options of finetune, predict and evaluate, checked. Each is a flag of the commands, and a keyword in Python."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.tasks import fields
from graphrt.tasks.fields import FLAG, FUNCTION, PATH, Check, either, holding, list_of, number, one_of, text, whole
from graphrt.tasks.recipe import MEAN, MOST_TOKENS, POOLING, SIZE, STD

LOADING = ("device", "executor", "threads", "optimize", "precision")
"""These go to `graphrt.load`."""

PICTURE_OPTIONS = ("size", "mean", "std", "channel_order", "path_column")
TEXT_OPTIONS = ("tokenizer", "max_length", "text_column")
LABEL_OPTIONS = ("target", "ignore_label", "class_weights")
GENERATION_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "stop")
EVERY_TASKS = ("task", "fetch", "pooling", "batch_size", "seed", "progress", "report")

_LABEL = Check("a text or a number", lambda value: isinstance(value, str | int | float), str)
_RATE = Check("a positive number", lambda value: number(0).accepts(value) and value > 0, float)
_SHARE = Check("a share between 0 and 1", lambda value: _RATE.accepts(value) and value < 1, float)
_STOP = Check("a text that is not empty", lambda value: text().accepts(value) and value != "")
_PATTERNS = list_of(text(), 0, 100_000)


@dataclass(frozen=True)
class Options:
    """What a task is told about the data and the model. It lists those that it has a use for."""

    task: str | None = holding(text(100))
    fetch: str | None = holding(text())
    target: str | None = holding(text())
    text_column: tuple[str, ...] = holding(list_of(text(), 0, 2), ())
    path_column: str | None = holding(text())
    ignore_label: str | None = holding(_LABEL)
    class_weights: Any = holding(either(one_of("balanced"), list_of(number(0), 2, 1 << 20)))
    classes: int | None = holding(whole(1))
    threshold: float | None = holding(number(0, 1))
    size: tuple[int, int] | None = holding(SIZE)
    mean: tuple[float, ...] | None = holding(MEAN)
    std: tuple[float, ...] | None = holding(STD)
    channel_order: str | None = holding(one_of("rgb", "bgr"))
    flip: bool = holding(FLAG, False)
    crop: bool = holding(FLAG, False)
    dictionary: Path | None = holding(PATH)
    old_dictionary: Path | None = holding(PATH)
    tokenizer: Path | None = holding(PATH)
    max_length: int | None = holding(whole(1, MOST_TOKENS))
    pooling: str | None = holding(POOLING)
    max_tokens: int | None = holding(whole(1))
    temperature: float = holding(number(0), 0.0)
    top_k: int | None = holding(whole(0))
    top_p: float | None = holding(number(0, 1))
    repetition_penalty: float | None = holding(_RATE)
    stop: tuple[str, ...] = holding(list_of(_STOP, 0, 1000), ())
    batch_size: int | None = holding(whole(1))
    seed: int = holding(whole(0, 2**64 - 1), 0)
    progress: bool = holding(FLAG, False)  # Whether a long run shows a bar.
    report: Callable[[str], Any] = holding(FUNCTION, lambda _: None)  # Gets each remark for the user.


@dataclass(frozen=True)
class Schedule:
    """What only `finetune` reads. None leaves the choice to the task."""

    output: Path | None = holding(PATH)
    validation: float | Path | None = holding(either(_SHARE, PATH))
    epochs: int | None = holding(whole(1))
    patience: int | None = holding(whole(0))
    monitor: str | None = holding(text(100))
    learning_rate: float | None = holding(_RATE)
    head_learning_rate: float | None = holding(_RATE)
    freeze: tuple[str, ...] = holding(_PATTERNS, ())
    train_only: tuple[str, ...] = holding(_PATTERNS, ())
    lora: int | None = holding(whole(0))  # 0 trains whole weights.
    training_mode: bool = holding(FLAG, False)
    checkpoint: Path | None = holding(PATH)
    plot: Path | None = holding(PATH)
    recompute: bool = holding(FLAG, False)
    keep_worse: bool = holding(FLAG, False)
    quantize: str | None = holding(one_of("int8", "int4", "float16"))
    max_drop: float | None = holding(number(0))
    keep: tuple[str, ...] = holding(_PATTERNS, ())


def options_from(given: Mapping[str, Any], *others: str) -> tuple[Options, dict[str, Any]]:
    """The options among `given`, and the arguments for loading the model. `others` are the caller's to read."""
    named = {"target" if name == "label_column" else name: value for name, value in given.items()}
    known = [*fields.names_of(Options), *LOADING, *others]
    if strangers := [name for name in named if name not in known]:
        raise GraphrtError(f"There is no option {strangers[0]!r}. There are: {', '.join(sorted(known))}.")
    own = {name: value for name, value in named.items() if name not in (*LOADING, *others)}
    loading = {name: named[name] for name in LOADING if named.get(name) is not None}
    return fields.checked(Options, own, "option"), loading


def refuse_unused(options: Options, used: tuple[str, ...], what: str) -> None:
    """Refuse what would have no effect."""
    for name in fields.changed(options):
        if name not in (*used, *EVERY_TASKS):
            raise GraphrtError(f"--{name.replace('_', '-')} has no meaning for {what}. Leave it out.")


def data_path(data: Any) -> Path:
    if not isinstance(data, str | os.PathLike):
        raise GraphrtError(f"The data must be the path of a folder or a file, but is a {type(data).__name__}.")
    path = Path(data)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
        raise GraphrtError(f"{path} is not a text file. Save it as CSV, in UTF-8.")
    if not os.path.exists(path):
        raise GraphrtError(f"{path} does not exist. Give the folder or the file that holds the data.")
    return path
