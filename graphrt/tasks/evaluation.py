"""`evaluate`: how a model does on labelled data."""

from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.tasks.examples import Examples, gathered
from graphrt.tasks.fields import PATH
from graphrt.tasks.options import Options, data_path, options_from
from graphrt.tasks.prediction import Predictor
from graphrt.tasks.source import Source, open_source
from graphrt.tasks.task import Figures, Report, Task


def evaluate(model: Any, data: Any, **options: Any) -> Figures:
    """The figures of a model on `data`, which is a folder or a file as for `finetune`.

    `model` is a path or a Model, and `options` are the flags of `graphrt evaluate`, as keywords. A figure of one class
    has a key such as "recall/cat".
    """
    return flattened(report_on(model, data, **options))


def report_on(model: Any, data: Any, **given: Any) -> Report:
    (options, loading), path, plot = options_from(given, "plot"), data_path(data), given.get("plot")
    if plot is not None:
        from graphrt.tasks import plots

        if not PATH.accepts(plot):
            raise GraphrtError(f"The option 'plot' is {plot!r:.60}, but must be a path.")
        plots.check_plot(Path(plot), [path])
    source = open_source(model, loading)
    predictor = Predictor.of(source, path, options)
    report = predictor.task.report(predictor, examples_to_score(source, predictor.task, path, options))
    if plot is not None:
        plots.write_report(Path(plot), report)
    return report


def examples_to_score(source: Source, task: Task, path: Path, options: Options) -> Examples:
    """Of data that holds some examples out itself, only those."""
    examples = gathered(task.read(source, path, options), path, task.stratum)
    return held_out if len(held_out := examples.own_split()[1]) else examples


def flattened(report: Report) -> Figures:
    by_class = {f"{key}/{name}": value for name, figures in report.classes.items() for key, value in figures.items()}
    return report.figures | by_class
