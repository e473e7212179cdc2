"""Pictures of a run and of a report. Names from users' data are never read as formulas."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.durable import refuse_replacing, write_bytes
from graphrt.tasks.data.decoding import decoded
from graphrt.tasks.examples import Examples
from graphrt.tasks.task import Report

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor
    from graphrt.tasks.running import Run

_EXAMPLES, _MOST_CLASSES = 4, 40


def check_plot(path: Path, files_read: Sequence[Path]) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise GraphrtError(f"Cannot write {path}: a plot is a file whose name ends in .png, .svg or .pdf.")
    refuse_overwriting(path, files_read)
    refuse_replacing(path, path.suffix.lower())
    require_folder(path, path.parent)
    require("matplotlib.figure", extra="plot")


def refuse_overwriting(path: Path, files_read: Sequence[Path]) -> None:
    if path.is_file() and any(file.is_file() and path.samefile(file) for file in files_read):
        raise GraphrtError(f"Cannot write {path}: this command reads it. Choose another name.")


def require_folder(path: Path, folder: Path) -> None:
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise GraphrtError(f"Cannot write {path}: {folder} is not a folder that can be written to.")


def write_run(path: Path, run: "Run", predictor: "Predictor", held_out: Examples) -> None:
    """A panel for each figure. Below them are a few held-out pictures, with the truth and with the result."""
    from graphrt.training.history import HELD_OUT

    draws = bool(predictor.task.draw and predictor.recipe.picture)
    figure = _figure(max(5 * len(run.before), 10), 3.6 + 5.4 * draws)
    top, bottom = figure.subfigures(2, 1, height_ratios=(2, 3)) if draws else (figure, None)
    for axes, name in zip(top.subplots(1, len(run.before), squeeze=False)[0], run.before, strict=True):
        training = [(row["epoch"], row[name]) for row in run.epochs if name in row]
        scored = [(row["epoch"], row[HELD_OUT + name]) for row in run.epochs if HELD_OUT + name in row]
        for label, points, colour in (
            ("training", training, "C0"),
            ("held out", [(0, run.before[name]), *scored], "C1"),
        ):
            if points:
                axes.plot(*zip(*points, strict=True), marker=".", label=label, color=colour)
        if run.best:
            axes.axvline(run.best["epoch"], color="grey", linestyle=":", label="kept")
        axes.set(xlabel="epoch", title=name)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
    if bottom:
        _examples(bottom, predictor, held_out)
    _save(figure, path)


def write_report(path: Path, report: Report) -> None:
    """The confusion matrix, of the classes with the most mistakes if there are many; or else the figures as bars."""
    if report.confusion is None:
        each = {name: _main(figures, report.figure) for name, figures in report.classes.items()}
        bars = dict(sorted(each.items(), key=lambda item: item[1])[:_MOST_CLASSES]) or report.figures
        axes = (figure := _figure(6, 1.2 + 0.3 * len(bars))).subplots()
        axes.bar_label(axes.barh(range(len(bars)), list(bars.values())), fmt=" %.3g")
        axes.set_yticks(range(len(bars)), [name[:30] for name in bars], parse_math=False)
    else:
        names, counts = report.confusion
        wrong = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
        chosen = np.sort(np.argsort(-wrong, kind="stable")[:_MOST_CLASSES])
        shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[np.ix_(chosen, chosen)]
        axes = (figure := _figure(side := 3.5 + 0.4 * len(chosen), side)).subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(shares):
            count, colour = counts[chosen[row], chosen[column]], "white" if shares[row, column] > 0.5 else "black"
            axes.text(
                column, row, f"{count:.0f}" if count < 1e4 else f"{count:.0e}", ha="center", va="center", color=colour
            )
        labels = [names[number][:30] for number in chosen]
        axes.set_xticks(range(len(chosen)), labels, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(chosen)), labels, parse_math=False)
        axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(f"{report.figure.replace('_', ' ')} {report.figures[report.figure]:.4g}")
    _save(figure, path)


def _main(figures: dict[str, float], name: str) -> float:
    return figures.get(name, next(iter(figures.values())))


def _examples(panel: Any, predictor: "Predictor", held_out: Examples) -> None:
    task, recipe = predictor.task, predictor.recipe
    assert task.draw
    chosen = held_out.only(np.unique(np.linspace(0, len(held_out) - 1, _EXAMPLES).astype(int)))
    grid = panel.subplots(2, len(chosen), squeeze=False)
    for column, (example, result) in zip(grid.T, predictor.on(chosen), strict=True):
        for axes, title, shown in zip(
            column, ("truth", "result"), (task.expected(example.truth, recipe), result), strict=True
        ):
            axes.imshow(task.draw(decoded(example.item, "RGB"), shown, recipe))
            axes.set(title=title, xticks=[], yticks=[])


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", extra="plot").Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # One for each letter that the font lacks.
        figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:].lower(), dpi=120)
    write_bytes(path, buffer.getvalue())
